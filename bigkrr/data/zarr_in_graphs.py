"""The zarr arrays within a user's Dask graph, which Dask reads as stored, and as fill values where it finds none."""

from collections.abc import Sequence
from copy import copy
from typing import Any

import dask.array as da
import zarr
from dask.blockwise import Blockwise
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, Task

from bigkrr.errors import InputError, StorageError, redact
from bigkrr.rows.zarr_rows import has_metadata, packing_of, require_chunks, with_absolute_path


class WitnessedArray(zarr.Array):
    def __getitem__(self, selection: Any) -> Any:
        if not has_metadata(self):
            raise StorageError(
                f"The zarr array {redact(str(self.store_path))} cannot be seen from the process that has to "
                "read it. Keep it where every worker sees it at one path, or load it into memory."
            )
        return super().__getitem__(selection)


class UndecodedArray(WitnessedArray):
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


def witnessed_array(array: Any) -> Any:
    """The same Dask array, of which each block has the stores' numbers or raises."""
    graph = _witnessed_graph(array.dask)
    return array if graph is array.dask else da.Array(graph, array.name, array.chunks, meta=array._meta)


def witnessed_partitions(frame: Any) -> Sequence[Any]:
    """The same for a Dask frame, as delayed partitions."""
    parts = frame.to_delayed()
    graph = _witnessed_graph(parts[0].dask)
    return [Delayed(part.key, graph, layer=part.__dask_layers__()[0]) for part in parts]


def _witnessed_graph(graph: HighLevelGraph) -> HighLevelGraph:
    walk, changed = _Walk(), {}
    for name, layer in graph.layers.items():
        # A blockwise layer shows what it holds without making its tasks.
        held = (layer.task, layer.indices) if isinstance(layer, Blockwise) else dict(layer)
        if (replaced := walk.replaced(held)) is not held:
            changed[name] = walk.replaced(dict(layer)) if isinstance(layer, Blockwise) else replaced
    return HighLevelGraph({**graph.layers, **changed}, graph.dependencies) if changed else graph


class _Walk:
    def __init__(self) -> None:
        self._twins: dict[int, Any] = {}

    def replaced(self, node: Any, is_decoded: bool = False) -> Any:
        """A copy of `node` with its zarr arrays witnessed, or `node` itself if it holds none."""
        if type(node) is zarr.Array:
            return self._twin(node, is_decoded)
        if type(node) in (dict, list, tuple):
            old = list(node.values()) if type(node) is dict else node
            new = list(map(self.replaced, old))
            if all(a is b for a, b in zip(old, new, strict=True)):
                return node
            return dict(zip(node, new, strict=True)) if type(node) is dict else type(node)(new)
        is_xarray = type(node).__module__.startswith(
            ("xarray.core.indexing", "xarray.cod", "xarray.backends")
        )
        if isinstance(node, Task | DataNode) or is_xarray:
            for name in ("array", "_array") if is_xarray else ("args", "kwargs", "value"):
                held = getattr(node, name, None)
                if (replaced := self.replaced(held, is_xarray)) is not held:
                    node = copy(node)
                    setattr(node, name, replaced)
        return node

    def _twin(self, array: Any, is_decoded: bool) -> Any:
        if id(array) not in self._twins:
            require_chunks(array, f"The zarr array {redact(str(array.store_path))}")
            twin = self._twins[id(array)] = copy(with_absolute_path(array))
            is_plain = is_decoded or not array.attrs
            object.__setattr__(twin, "__class__", WitnessedArray if is_plain else UndecodedArray)
        return self._twins[id(array)]
