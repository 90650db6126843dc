"""Check that a cluster's processes can run our tasks, before one shuts down trying."""

from collections.abc import Callable

from bigkrr.progress import logger

Versions = dict[str, str | None]


def version_probe() -> Callable[[], Versions]:
    """A local function pickles by value, so it runs where bigkrr is not installed."""

    def probe():  # type: ignore[no-untyped-def]  # noqa: ANN202  (An annotation would need this module.)
        from importlib import import_module, metadata

        found = {}
        for package in ("bigkrr", "dask", "distributed", "numba", "numpy", "scipy", "zarr"):
            try:
                found[package] = (
                    import_module(package).__version__ if package == "bigkrr" else metadata.version(package)
                )
            except (ImportError, AttributeError):
                found[package] = None
        return found

    return probe


def objection(who: str, theirs: Versions, ours: Versions) -> str | None:
    """Why this process cannot take part, if it cannot. Lesser differences are logged."""
    if missing := [package for package, version in theirs.items() if version is None]:
        return f"{who} lacks {', '.join(missing)}"
    if theirs["bigkrr"] != ours["bigkrr"]:
        return f"{who} has bigkrr {theirs['bigkrr']}, and this process {ours['bigkrr']}"
    for package, version in theirs.items():
        if version != ours[package]:
            logger.warning("%s has %s %s, and this process %s", who, package, version, ours[package])
    return None
