"""A million synthetic rows of 8 features, solved exactly inside a memory limit."""

from argparse import ArgumentParser, Namespace

from benchmarks import cases, plots
from benchmarks.bench import Bench, ratio
from benchmarks.suites.targets import check_answer, check_forecast, check_peak, one_sweep
from benchmarks.trials import Trial


def add_options(parser: ArgumentParser) -> None:
    parser.add_argument("--rows", type=int)
    parser.add_argument("--gamma", type=float, default=0.05)
    parser.add_argument("--alpha", type=float, default=0.1)
    parser.add_argument("--memory-limit", default="4GB")


def run(bench: Bench, options: Namespace) -> None:
    from dask.utils import parse_bytes

    n = options.rows or bench.by_size(2_500, 100_000, 1_000_000)
    case, title = cases.waves(n, gamma=options.gamma, alpha=options.alpha), f"{n:,} synthetic rows"
    sweep = one_sweep(bench, case)
    ours = bench.once(Trial("bigkrr", case, {"memory_limit": options.memory_limit}, verbose=True))
    bench.check(f"{title}: time in float64 sweeps", ratio(ours, sweep), most=12)
    check_peak(bench, ours, title, parse_bytes(options.memory_limit) / 1e9)
    check_answer(bench, ours, title)
    check_forecast(bench, ours, title)
    if ours["status"] == "ok":
        with plots.panels(bench, 1, f"{title}, Gaussian kernel, under {options.memory_limit}") as (panel,):
            iterations, residuals = zip(*ours["history"], strict=True)
            panel.semilogy(
                iterations, residuals, "o-", color=plots.BLUE, label=f"{ours['seconds']:,.0f} s in all"
            )
            panel.axhline(case.tol, color=plots.GREY, linestyle=":", label="tolerance")
            panel.set(xlabel="iteration", ylabel="relative residual")
