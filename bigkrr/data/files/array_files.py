"""Arrays in .npy, .npz and zarr, opened without being loaded; and sparse ones in .npz and libsvm (svmlight) files."""

import io
import warnings
import weakref
import zipfile
from codecs import BOM_UTF8
from collections.abc import Callable, Collection, Sequence
from functools import cache, cached_property, partial
from typing import IO, Any, cast

import numpy as np

from bigkrr.data.data_file import DataFile
from bigkrr.data.tables.header import named_among
from bigkrr.errors import BigKRRError, BudgetError, InputError, redact, suggest
from bigkrr.progress import format_bytes
from bigkrr.rows.sources import BLOCK_BYTES, MappedRows, MemoryRows, Rows
from bigkrr.rows.views import StackedRows
from bigkrr.rows.zarr_rows import ZarrRows, dimensions_of, require_one_row_dimension
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.scratch import Scratch
from bigkrr.storage.folder import Folder, Location

MEMORY_SHARE = 0.15  # A packed array larger than this part of the free memory is unpacked to disk.

STATEMENTS = {0: b"indices are zero-based", 1: b"indices are one-based"}  # As scikit-learn writes them.


class ArraySource:
    """One unnamed array, or the named members of an .npz file or a zarr group."""

    n_features: int | None = None  # What a model takes, for a format that does not state its width.
    first_index: int | None = None  # For a format that does not state it: a model's, and once read, its own.

    def __init__(self, name: str, members: dict[str | None, Callable[[], Rows]]) -> None:
        self.name = name
        self._members = {key: cache(load) for key, load in members.items()}  # Each is unpacked once.
        self._first: Rows | None = None

    @property
    def names(self) -> list[str]:
        return [name for name in self._members if name is not None]

    def find(self, wanted: str) -> str | None:
        """The member with this name, in any letter case."""
        alike = [name for name in self.names if name.lower() == wanted.strip().lower()]
        return wanted if wanted in alike else next(iter(alike), None)

    def get(self, wanted: str) -> Rows:
        """The member with this name, or else the only array."""
        key = self.find(wanted)
        if key is None and len(self._members) != 1:
            advice = " If it is a cube, name one of them with --target." * (wanted == "X")
            raise InputError(
                f'{self.name} holds no array named "{wanted}". {suggest(wanted, self.names)}{advice}'
            )
        try:
            rows = self._members[key or next(iter(self._members))]()
        except BigKRRError:
            raise
        except (ValueError, EOFError, KeyError) as error:
            cause = "it holds pickled objects, or is not an array" if "pickle" in str(error) else error
            raise InputError(f"{self.name} cannot be read as an array of numbers: {cause}.") from None
        require_one_row_dimension(self._first, rows)
        self._first = rows if self._first is None else self._first
        return rows


def open_arrays(files: Sequence[DataFile], budget: Budget) -> ArraySource:
    first = files[0]
    if first.kind == "npy":
        return ArraySource(first.name, {None: partial(_stack_npy, files, budget)})
    if len(files) > 1:
        raise InputError(f"Give one {first.kind} source, not {len(files)}.")
    return _open_zarr(first) if first.is_zarr else _open_npz(first, budget)


def _stack_npy(files: Sequence[DataFile], budget: Budget) -> Rows:
    pieces = [_open_npy(file, budget) for file in files]
    for piece in pieces:
        if piece.shape[1] != pieces[0].shape[1]:
            raise InputError(f"{piece.name} and {pieces[0].name} differ in their number of columns.")
    rows = pieces[0] if len(pieces) == 1 else StackedRows(pieces, str(files[0].place))
    rows.staged_bytes = sum(piece.staged_bytes for piece in pieces)
    return rows


def _open_npy(file: DataFile, budget: Budget) -> Rows:
    if file.place.is_local and file.member is None and file.compression is None:
        with file.explaining():
            return MappedRows(np.lib.format.open_memmap(file.path, mode="r"), file.name)
    with file.open() as content:
        return _map_copy(content, file.name, budget)


def _open_npz(file: DataFile, budget: Budget) -> ArraySource:
    with file.open() as content, zipfile.ZipFile(content) as archive:
        sizes = {entry.filename.removesuffix(".npy"): entry.file_size for entry in archive.infolist()}
    if {"format", "shape", "data"} <= sizes.keys():
        return ArraySource(file.name, {None: partial(_load_sparse, file, sum(sizes.values()), budget)})

    def unpack(member: str) -> Rows:
        name = f"{member} in {file.name}"
        with (
            file.open() as content,
            zipfile.ZipFile(content) as zipped,
            zipped.open(f"{member}.npy") as npy,
        ):
            if sizes[member] <= MEMORY_SHARE * budget.free_memory():
                return MemoryRows(np.lib.format.read_array(npy), name)
            return _map_copy(npy, name, budget)

    return ArraySource(file.name, {member: partial(unpack, member) for member in sizes})


def require_room_for_sparse(name: str, size: int, budget: Budget) -> None:
    if 2 * size > budget.free_memory():
        raise BudgetError(
            f"{name} is a sparse matrix of {format_bytes(size)}, which has to fit in memory twice. "
            "Raise memory_limit."
        )


def _load_sparse(file: DataFile, size: int, budget: Budget) -> Rows:
    from scipy import sparse

    require_room_for_sparse(file.name, size, budget)
    with file.open() as content:
        matrix = sparse.csr_array(sparse.load_npz(content))
    matrix.check_format()  # Indices out of range would be followed by compiled code.
    return MemoryRows(matrix, file.name)


def copy_to_scratch(content: IO[bytes], path: Location, name: str, budget: Budget) -> int:
    """Copy a stream to a file, and return the bytes of `disk_limit` that this has claimed."""
    with open(path, "wb") as copy:
        while block := content.read(BLOCK_BYTES):
            budget.claim_disk(len(block), f"The unpacked {name}")
            with Folder(path).parent.explaining("write"):
                copy.write(block)
                copy.flush()
        return copy.tell()


def _map_copy(content: IO[bytes], name: str, budget: Budget) -> Rows:
    scratch = Scratch()
    try:
        path = scratch.path / "array.npy"
        size = copy_to_scratch(content, path, name, budget)
        rows = MappedRows(np.lib.format.open_memmap(path, mode="r"), name)
    finally:
        scratch.close()  # The mapping keeps the bytes until it is dropped.
    rows.staged_bytes = size
    weakref.finalize(rows, budget.release_disk, size)
    return rows


def is_cube(file: DataFile, wanted: Collection[str]) -> bool:
    """Whether a zarr store is a cube: a group that names its dimensions, has a `wanted` column, and has no matrix X."""
    if not wanted or None in (arrays := _arrays_in(file)):
        return False
    if not all(dimensions_of(one) or not one.ndim for one in arrays.values()):
        return False
    coordinates = " ".join(str(one.attrs.get("coordinates", "")) for one in arrays.values()).split()
    if any(arrays[key].ndim == 2 for key in arrays.keys() & {"X", "x"} - set(coordinates)):
        return False
    names = {*arrays, *(name for one in arrays.values() for name in dimensions_of(one) if name)}
    return bool(named_among(sorted(names), wanted))


def _arrays_in(file: DataFile) -> dict[Any, Any]:
    """A group's arrays by name, or a store's one array under `None`."""
    import zarr

    from bigkrr.storage.zarr_arrays import open_store

    try:
        with file.place.explaining("read"), zarr.config.set({"array.rectilinear_chunks": True}):
            store = open_store(file.place, read_only=True)
            # Consolidated metadata is a listing that a later writer may not have brought up to date.
            node: Any = zarr.open(store, mode="r")
            if isinstance(node, zarr.Group):
                node = zarr.open_group(store, mode="r", use_consolidated=False)
            return {None: node} if isinstance(node, zarr.Array) else dict(node.arrays())
    except BigKRRError:
        raise
    except (ValueError, KeyError, TypeError) as error:
        cause = redact(str(error))
        if "rectilinear" in cause:
            cause = f"zarr {zarr.__version__} cannot read its rectilinear chunks. Upgrade zarr; that needs Python 3.12."
        raise InputError(f"{file.name} is not a readable zarr store: {cause}") from None


def _open_zarr(file: DataFile) -> ArraySource:
    arrays = _arrays_in(file)
    # A map's coordinates x and y are not the members X and y.
    axes = {name for key in arrays for name in dimensions_of(arrays[key]) if name != key}
    arrays = {
        key: arrays[key]
        for key in arrays
        if key not in axes & {"x", "y", "X", "Y"} or dimensions_of(arrays[key]) != (key,)
    }
    names = {key: f"{key} in {file.name}" if key else file.name for key in arrays}
    return ArraySource(file.name, {key: partial(ZarrRows, arrays[key], names[key]) for key in arrays})


class LibsvmSource(ArraySource):
    """The members X, which is sparse, and y. A file states neither its width nor its first index."""

    def __init__(self, files: Sequence[DataFile], budget: Budget) -> None:
        name = files[0].name if len(files) == 1 else str(files[0].place)
        super().__init__(
            name, {"X": self._features, "y": lambda: MemoryRows(self._loaded[1], f"y in {name}")}
        )
        self._files, self._budget = files, budget

    @cached_property
    def _loaded(self) -> tuple[Any, Any]:
        """X, with the file's indices as its columns, and y."""
        from scipy import sparse
        from sklearn.datasets import load_svmlight_file

        require_room_for_sparse(self.name, sum(file.size() for file in self._files), self._budget)
        pieces = []
        for file in self._files:
            try:
                with file.open() as content:
                    lines = io.BufferedReader(cast(Any, content))  # Arrow's streams have no lines.
                    lines.read(len(BOM_UTF8) * lines.peek().startswith(BOM_UTF8))
                    pieces.append(load_svmlight_file(lines, zero_based=True))
            except InputError:
                raise
            except (ValueError, OverflowError) as error:
                raise InputError(
                    f"{file.name} cannot be read as libsvm: {error}. "
                    "Each line needs one number as its target, and then index:value pairs in rising order. "
                    "If it is a table, give --delimiter."
                ) from None
        width = max(X.shape[1] for X, _ in pieces)
        for X, _ in pieces:
            X.resize(X.shape[0], width)
        return sparse.vstack([X for X, _ in pieces], "csr"), np.concatenate([y for _, y in pieces])

    def _features(self) -> Rows:
        X, first = self._loaded[0], self._files[0]
        head, remembered = first.head(), self.first_index
        stated = next((start for start, words in STATEMENTS.items() if words in head), None)
        has_zero = bool((X.indices == 0).any())
        if stated is None and remembered == 1 and has_zero:
            raise InputError(
                f"{self.name} has the index 0, but the file that the model was fitted on counts from 1. If this "
                f'one counts from 0, begin it with the line "# Column {STATEMENTS[0].decode()}". If that one did '
                "too, begin it so, and fit again."
            )
        self.first_index = 0 if has_zero else next(one for one in (stated, remembered, 1) if one is not None)
        X = X[:, self.first_index :]
        if self.n_features is not None:
            if X.shape[1] > self.n_features:
                raise InputError(
                    f"{self.name} has {X.shape[1]:,} features, but the model was fitted on {self.n_features:,}. "
                    "Remove the others, or fit on a file that has the last index on some line, if only as zero."
                    + f' If it counts from 1, begin it with the line "# Column {STATEMENTS[1].decode()}".'
                    * (not self.first_index and not has_zero)
                )
            if X.shape[1] < self.n_features and X.nnz and not has_zero and stated is remembered is None:
                warnings.warn(
                    f"{self.name} has neither index 0 nor {self.n_features}, and is read as counting from 1. "
                    "If it counts from 0, put 0:0 after the target on one line.",
                    stacklevel=2,
                )
            X.resize(X.shape[0], self.n_features)
        return MemoryRows(X, self.name)
