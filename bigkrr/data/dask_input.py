"""Dask collections as input: computed once into row blocks, with checks on the zarr arrays in their graphs.

Dask reads such an array as it is stored, and as fill values on a worker that cannot see the store. Lengths come from
the computed blocks, not from the metadata.
"""

from collections.abc import Callable, Sequence
from copy import copy
from functools import partial
from typing import Any

import dask
import dask.array as da
import numpy as np
import zarr
from dask.blockwise import Blockwise
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task
from dask.utils import key_split
from scipy import sparse

from bigkrr.arrays import Block
from bigkrr.data.staging import Part, Stage
from bigkrr.errors import InputError, StorageError, redact
from bigkrr.progress import Progress
from bigkrr.rows.conversion import as_rows
from bigkrr.rows.sources import Rows
from bigkrr.rows.zarr_rows import StampedRows, has_metadata, packing_of, require_chunks, with_absolute_path
from bigkrr.runtime.budget import Budget

XARRAY_WRAPPERS = ("xarray.core.indexing", "xarray.cod", "xarray.backends")  # The modules of its lazy arrays.


def zarr_as_dask(array: Any) -> Any:
    """A zarr array as a Dask array in blocks of whole rows. Each block has the array's values, or raises."""
    array = with_absolute_path(array)
    rows = StampedRows(as_rows(array), "The zarr array X", array)
    node = dask.delayed(rows, pure=False, traverse=False)
    shapes = ((span, (span.stop - span.start, rows.shape[1])) for span in rows.spans())
    blocks = [da.from_delayed(node.read(span), shape, rows.dtype) for span, shape in shapes]
    matrix = da.concatenate(blocks) if blocks else da.zeros(rows.shape)
    return matrix[:, 0] if rows.is_vector else matrix


class CheckedArray(zarr.Array):
    """A zarr array that raises, instead of giving fill values, in a process that does not see its store."""

    def __getitem__(self, selection: Any) -> Any:
        if not has_metadata(self):
            raise StorageError(
                f"The zarr array {redact(str(self.store_path))} cannot be seen from the process that has to "
                "read it. Keep it where every worker sees it at one path, or load it into memory."
            )
        return super().__getitem__(selection)


class UndecodedArray(CheckedArray):
    """An array whose attributes give its numbers a meaning, which Dask does not apply."""

    def __getitem__(self, selection: Any) -> Any:
        stored, name = super().__getitem__(selection), f"The zarr array {redact(str(self.store_path))}"
        packing = packing_of(self, name)
        if packing and (
            packing.is_scaled
            or packing.dtype != self.dtype
            or any(is_missing.any() for is_missing, _ in packing.missing(stored, stored))
        ):
            raise InputError(
                f"{name} is packed or has missing values, by its attributes, but Dask reads its numbers as they "
                "are stored. Give the zarr array itself, or open it with xarray.open_zarr."
            )
        return stored


def checked_array(array: Any) -> Any:
    """The same Dask array, of which each block has the stores' numbers or raises."""
    graph = _checked_graph(array.dask)
    return array if graph is array.dask else da.Array(graph, array.name, array.chunks, meta=array._meta)


def checked_partitions(frame: Any) -> Sequence[Any]:
    """A Dask frame's delayed partitions, of which each has the stores' numbers or raises."""
    parts = frame.to_delayed()
    graph = _checked_graph(parts[0].dask)
    return [Delayed(part.key, graph, layer=part.__dask_layers__()[0]) for part in parts]


def _checked_graph(graph: HighLevelGraph) -> HighLevelGraph:
    rewriter, changed = _GraphRewriter(), {}
    for name, layer in graph.layers.items():
        # A blockwise layer shows what it holds without making its tasks.
        held = (layer.task, layer.indices) if isinstance(layer, Blockwise) else dict(layer)
        if (replaced := rewriter.replaced(held)) is not held:
            changed[name] = rewriter.replaced(dict(layer)) if isinstance(layer, Blockwise) else replaced
    return HighLevelGraph({**graph.layers, **changed}, graph.dependencies) if changed else graph


class _GraphRewriter:
    def __init__(self) -> None:
        self._checked: dict[int, Any] = {}

    def replaced(self, node: Any, is_decoded: bool = False) -> Any:
        """A copy of `node` with its zarr arrays checked, or `node` itself if it holds none."""
        if type(node) is zarr.Array:
            return self._checked_copy(node, is_decoded)
        if type(node) in (dict, list, tuple):
            old = list(node.values()) if type(node) is dict else node
            new = list(map(self.replaced, old))
            if all(a is b for a, b in zip(old, new, strict=True)):
                return node
            return dict(zip(node, new, strict=True)) if type(node) is dict else type(node)(new)
        is_xarray = type(node).__module__.startswith(XARRAY_WRAPPERS)
        if isinstance(node, Task | DataNode) or is_xarray:
            for name in ("array", "_array") if is_xarray else ("args", "kwargs", "value"):
                held = getattr(node, name, None)
                if (replaced := self.replaced(held, is_xarray)) is not held:
                    node = copy(node)
                    setattr(node, name, replaced)
        return node

    def _checked_copy(self, array: Any, is_decoded: bool) -> Any:
        if id(array) not in self._checked:
            require_chunks(array, f"The zarr array {redact(str(array.store_path))}")
            checked = self._checked[id(array)] = copy(with_absolute_path(array))
            is_plain = is_decoded or not array.attrs
            object.__setattr__(checked, "__class__", CheckedArray if is_plain else UndecodedArray)
        return self._checked[id(array)]


def stage_collections(
    sources: dict[str, Any], budget: Budget, client: Any, progress: Progress
) -> dict[str, Rows]:
    """Compute these Dask arrays and frames together, and stage each under its name."""
    progress.report("reading")
    stages = {name: Stage(budget, name) for name in sources}

    def put(order: int, part: Part) -> None:
        for name, block in part.items():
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
        return checked_array(source.to_dask_array())
    source = checked_array(source)
    if source.ndim not in (1, 2):
        raise InputError(f"A Dask array must have one or two dimensions, but this one has {source.ndim}.")
    if source.ndim == 1 or source.numblocks[1] == 1:
        return source
    if np.isnan(source.shape).any():
        return source.rechunk({1: -1})
    return source.rechunk({0: min(max(source.chunks[0]), max(2**23 // source.shape[1], 1)) or 1, 1: -1})


def computed(source: Any) -> Any:
    if not _is_frame(source):
        return checked_array(source).compute()
    import pandas as pd

    return pd.concat(dask.compute(*checked_partitions(source)))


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
    return [dask.delayed(_only_item, pure=False)(part) for part in checked_partitions(joined)]


def _join_partitions(names: tuple[str, ...], *partitions: Any) -> Any:
    import pandas as pd

    if len(lengths := {len(partition) for partition in partitions}) > 1:
        raise InputError(f"{' and '.join(names)} differ in length: one partition has {sorted(lengths)} rows.")
    return pd.Series([dict(zip(names, map(as_numbers, names, partitions), strict=True))])


def _only_item(series: Any) -> Part:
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
    return [dask.delayed(partial(_as_part, name), pure=False)(block) for block in blocks]


def _as_part(name: str, block: Any) -> Part:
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
    nodes: list[Any], client: Any, progress: Progress, put: Callable[[int, Part], None]
) -> None:
    from bigkrr.runtime.cluster.connection import Connection

    link = Connection(client, progress)
    link.some_workers(set())
    futures = client.compute(nodes, optimize_graph=False)
    for order in range(len(futures)):
        (part,) = link.wait([client.gather(futures[order], asynchronous=True)], needed=None)
        put(order, part)
        futures[order] = None
        progress.report("reading", (order + 1) / len(futures))
