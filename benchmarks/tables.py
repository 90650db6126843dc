"""Results as text."""

from collections.abc import Sequence

from benchmarks.processes import Record

LONGEST_TABLE = 40
COLUMNS = ("run", "seconds", "planned", "peak GB", "residual", "test error", "")


def line(record: Record) -> str:
    name, *figures, remark = _cells(record)
    shown = [f"{column} {cell}" for column, cell in zip(COLUMNS[1:], figures, strict=False) if cell]
    return f"{name}: {', '.join(filter(None, [*shown, remark]))}"


def summary(records: Sequence[Record], checks: Sequence[Record]) -> str:
    parts = []
    if 0 < len(records) <= LONGEST_TABLE:
        parts.append(_aligned([COLUMNS, *map(_cells, records)]))
    if checks:
        parts.append(_aligned([("figure", "value", "target", ""), *map(_check_cells, checks)]))
    return "".join(f"\n{part}\n" for part in parts)


def title(record: Record) -> str:
    who = " ".join(filter(None, [record["contender"], record.get("label")]))
    if "workers" in record:
        who += f" on {record['workers']}"
    shape = f" {record['n']:,}×{record['p']:,} {record['kernel']}" if "p" in record else ""
    return f"{record['case']}{shape}, {who}"


def _cells(record: Record) -> tuple[str, ...]:
    peak, is_sampled = record.get("peak_bytes"), "sample" in record.get("residual_of", "")
    remarks = [record["status"] * (record["status"] != "ok"), record.get("why")]
    if report := record.get("report"):
        remarks.append(
            f"{report['gram']}, {report['precision']}, rank {report['rank']}, {report['n_iter']} iterations"
            if report["solver"] in ("cg", "minres")
            else f"{report['route']}, {report['solver']}"
        )
    return (
        title(record),
        _number(record.get("seconds"), ".3g"),
        _number(record.get("predicted_seconds"), ".3g"),
        _number(peak and peak / 1e9, ".2f"),
        _number(record.get("residual"), ".1e") + " (sample)" * is_sampled,
        _number(record.get("misclassified"), ".2%") or _number(record.get("test_rmse"), ".4f"),
        ": ".join(filter(None, remarks)),
    )


def _check_cells(check: Record) -> tuple[str, ...]:
    bounds = [f"{sign} {check[key]:.5g}" for sign, key in (("≥", "least"), ("≤", "most")) if check[key]]
    verdict = {True: "met", False: "MISSED", None: ""}[check["met"]]
    return check["name"], _number(check["value"], ".4g") or "not measured", ", ".join(bounds), verdict


def _number(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _aligned(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
