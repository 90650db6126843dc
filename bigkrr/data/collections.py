"""Dask arrays and frames, computed once into row blocks. Lengths come from the blocks, not from the metadata."""

from collections.abc import Callable
from functools import partial
from typing import Any

import dask
import numpy as np
from dask.utils import key_split
from scipy import sparse

from bigkrr.arrays import Block
from bigkrr.data.staging import Stage
from bigkrr.data.zarr_in_graphs import witnessed_array, witnessed_partitions
from bigkrr.errors import InputError
from bigkrr.progress import Progress
from bigkrr.rows.conversion import as_rows
from bigkrr.rows.sources import Rows
from bigkrr.runtime.budget import Budget

Pieces = dict[str, Block]  # One block of each source that shares a graph node.


def stage_collections(
    sources: dict[str, Any], budget: Budget, client: Any, progress: Progress
) -> dict[str, Rows]:
    progress.report("reading")
    stages = {name: Stage(budget, name) for name in sources}

    def put(order: int, pieces: Pieces) -> None:
        for name, block in pieces.items():
            stages[name].put(order, block)
        progress.pulse()

    frames = _aligned_frames(sources)
    nodes = _frame_nodes(frames) if frames else []
    others = {name: source for name, source in sources.items() if name not in frames}
    if len(apart := [*list(frames.values())[:1], *others.values()]) > 1:
        _require_one_order(apart)
    for name, source in others.items():
        nodes += _frame_nodes({name: source}) if _is_frame(source) else _array_nodes(name, source)
    if client is None:
        sinks = [dask.delayed(partial(put, order), pure=False)(node) for order, node in enumerate(nodes)]
        dask.compute(*sinks, scheduler="threads", optimize_graph=False)
    else:
        _gather_in_order(nodes, client, progress, put)
    return {name: stage.finish() for name, stage in stages.items()}


def whole_rows(source: Any) -> Any:
    """A Dask array or frame as a Dask array whose blocks span all the columns."""
    if _is_frame(source):
        return witnessed_array(source.to_dask_array())
    source = witnessed_array(source)
    if source.ndim not in (1, 2):
        raise InputError(f"A Dask array must have one or two dimensions, but this one has {source.ndim}.")
    if source.ndim == 1 or source.numblocks[1] == 1:
        return source
    if np.isnan(source.shape).any():
        return source.rechunk({1: -1})
    return source.rechunk({0: min(max(source.chunks[0]), max(2**23 // source.shape[1], 1)) or 1, 1: -1})


def computed(source: Any) -> Any:
    if not _is_frame(source):
        return witnessed_array(source).compute()
    import pandas as pd

    return pd.concat(dask.compute(*witnessed_partitions(source)))


def _is_frame(source: Any) -> bool:
    return hasattr(source, "expr") and hasattr(source, "divisions")


def _aligned_frames(sources: dict[str, Any]) -> dict[str, Any]:
    """The frames and series that are columns of one table with the first."""
    frames = {name: source for name, source in sources.items() if _is_frame(source)}
    if not frames:
        return {}
    from dask.dataframe.dask_expr._expr import are_co_aligned

    first = next(iter(frames.values()))
    return {name: frame for name, frame in frames.items() if are_co_aligned(first.expr, frame.expr)}


def _frame_nodes(frames: dict[str, Any]) -> list[Any]:
    """Join the partitions first: apart, the optimiser may read or shuffle each into a different row order."""
    import dask.dataframe as dd

    joined = dd.map_partitions(
        partial(_join_partitions, tuple(frames)),
        *frames.values(),
        meta=(None, object),
        align_dataframes=False,  # By position, as scikit-learn matches rows.
        enforce_metadata=False,
    )
    return [dask.delayed(_only_item, pure=False)(part) for part in witnessed_partitions(joined)]


def _join_partitions(names: tuple[str, ...], *partitions: Any) -> Any:
    import pandas as pd

    if len(lengths := {len(partition) for partition in partitions}) > 1:
        raise InputError(f"{' and '.join(names)} differ in length: one partition has {sorted(lengths)} rows.")
    return pd.Series([dict(zip(names, map(as_numbers, names, partitions), strict=True))])


def _only_item(series: Any) -> Pieces:
    return series.iloc[0]


def _require_one_order(sources: list[Any]) -> None:
    """A shuffle leaves rows in no fixed order, so sources that each run their own do not line up."""
    shuffles = [
        {key[0] if isinstance(key, tuple) else key for key in graph if "shuffle" in key_split(key)}
        for graph in (
            (source.optimize() if _is_frame(source) else source).__dask_graph__() for source in sources
        )
    ]
    if len({frozenset(names) for names in shuffles if names}) > 1:
        raise InputError(
            "X and y each come from a shuffle, sort or merge of their own, so their rows may not line up. "
            'Pass columns of one frame, as in fit(frame[columns], frame["y"]), or call frame.persist() first.'
        )


def _array_nodes(name: str, source: Any) -> list[Any]:
    # Not optimised: fusing would give X and y each a copy of the tasks that they share.
    blocks = whole_rows(source).to_delayed(optimize_graph=False).ravel()
    return [dask.delayed(partial(_one_piece, name), pure=False)(block) for block in blocks]


def _one_piece(name: str, block: Any) -> Pieces:
    return {name: as_numbers(name, block)}


def as_numbers(name: str, block: Any) -> Block:
    if hasattr(block, "to_numpy"):
        kinds = block.dtypes if block.ndim == 2 else [block.dtype]
        if all(kind.kind in "fiub" for kind in kinds):
            return block.to_numpy(np.float64, na_value=np.nan)
    if sparse.issparse(block):
        return block
    rows: Any = as_rows(
        np.asanyarray(block).view(np.ndarray) if isinstance(block, np.memmap) else block, name
    )
    return rows.array[:, 0] if rows.is_vector else rows.array


def _gather_in_order(
    nodes: list[Any], client: Any, progress: Progress, put: Callable[[int, Pieces], None]
) -> None:
    from bigkrr.runtime.cluster.connection import Connection

    link = Connection(client, progress)
    link.some_workers(set())
    futures = client.compute(nodes, optimize_graph=False)
    for order in range(len(futures)):
        (pieces,) = link.wait([client.gather(futures[order], asynchronous=True)], needed=None)
        put(order, pieces)
        futures[order] = None
        progress.report("reading", (order + 1) / len(futures))
