"""What the plots share."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from benchmarks.bench import Bench
from benchmarks.processes import Record

# Okabe and Ito's colours, which stay apart under colour blindness.
BLUE, SKY, ORANGE, GREEN, PINK, RED, GREY = (
    *("#0072B2", "#56B4E9", "#E69F00", "#009E73"),
    *("#CC79A7", "#D55E00", "#888888"),
)


@contextmanager
def panels(bench: Bench, count: int, title: str, suffix: str = "") -> Iterator[Sequence[Any]]:
    """Axes side by side, saved beside the JSON with one legend."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(max(4.6 * count, 7), 4.6), layout="constrained")
    axes = list(figure.subplots(1, count, squeeze=False)[0])
    for panel in axes:
        panel.grid(alpha=0.25)
        panel.set_axisbelow(True)
        panel.spines[["top", "right"]].set_visible(False)
    yield axes
    hardware = bench.about["hardware"]
    where = f"{hardware['cores']} cores, {hardware['memory_bytes'] / 1e9:.0f} GB, {hardware['processor']}"
    figure.suptitle(f"{title}\n{'driver: ' * bool(bench.scheduler)}{where}", fontsize=11)
    entries = {
        label: handle
        for panel in axes
        for handle, label in zip(*panel.get_legend_handles_labels(), strict=True)
    }
    columns = min(len(entries), 2 * count + 1) or 1
    figure.legend(entries.values(), entries, loc="outside lower center", ncols=columns, frameon=False)
    figure.savefig(f"{bench.stem}{suffix}.png", dpi=130)
    print(f"Drawn: {bench.stem}{suffix}.png")


def curve(
    panel: Any, records: Sequence[Record], x: str, y: str, scale: float = 1, **style: Any
) -> list[Record]:
    """Draws the runs that have both figures, and returns them."""
    drawn = [record for record in records if record.get(x) and record.get(y)]
    if drawn:
        style = {"marker": "o", "markersize": 4} | style
        panel.plot([r[x] for r in drawn], [r[y] * scale for r in drawn], **style)
    return drawn


def logarithmic(*axes: Any) -> None:
    """Logarithmic x or y axes, with plain numbers on them."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    for axis in axes:
        axis.axes.set(**{f"{axis.axis_name}scale": "log"})
        low, high = axis.get_view_interval()
        axis.set_major_locator(LogLocator(subs=(1, 2, 5) if high < 60 * low else (1,)))
        axis.set_major_formatter(FuncFormatter(lambda value, _: f"{value:,.10g}"))
        axis.set_minor_formatter(NullFormatter())
