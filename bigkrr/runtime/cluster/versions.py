"""Check that a cluster's processes can run our tasks, before one shuts down trying."""

from collections.abc import Callable
from functools import cache

from distributed import Client

from bigkrr.errors import ClusterError
from bigkrr.progress import logger
from bigkrr.runtime.cluster.link import Link
from bigkrr.runtime.cluster.pythons import other_pythons, require_same_python

Versions = dict[str, str | None]


def require_versions(client: Client, link: Link, workers: list[str]) -> None:
    """Refuse a cluster whose scheduler, or one of whose workers, cannot run our tasks."""

    async def ask() -> Versions:
        return await client.run_on_scheduler(version_probe())

    require_same_python(client)
    (found,) = link.wait([ask()], [])
    reasons = [objection("the scheduler", found, _ours()), *objections(client, link, workers).values()]
    if text := "; ".join(filter(None, reasons)):
        raise ClusterError(
            f"This cluster cannot run bigkrr: {text}. Install the same build everywhere, and restart its processes."
        )


def objections(client: Client, link: Link, workers: list[str]) -> dict[str, str]:
    """Those of the workers that cannot take part, each with the reason."""
    refused = other_pythons(client, link, workers)
    if alike := [name for name in workers if name not in refused]:
        (found,) = link.wait([client.run(version_probe(), workers=alike, asynchronous=True)], alike)
        refused |= {name: why for name in alike if (why := objection(f"worker {name}", found[name], _ours()))}
    return refused


@cache
def _ours() -> Versions:
    return version_probe()()


def version_probe() -> Callable[[], Versions]:
    """A local function pickles by value, so it runs where bigkrr is not installed."""

    def probe():  # type: ignore[no-untyped-def]  # noqa: ANN202  (An annotation would need this module.)
        from contextlib import suppress
        from importlib import import_module, metadata

        found = {}
        for package in ("bigkrr", "dask", "distributed", "numba", "numpy", "scipy", "zarr"):
            try:
                found[package] = (
                    import_module(package).__version__ if package == "bigkrr" else metadata.version(package)
                )
            except (ImportError, AttributeError):
                found[package] = None
        if found["bigkrr"] is not None:
            with suppress(ImportError, AttributeError):  # Release 0.1.0 names no build.
                found["bigkrr"] += "+" + import_module("bigkrr.importing").build()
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
