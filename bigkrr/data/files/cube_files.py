"""NetCDF files and xarray's zarr stores, opened without being loaded."""

import os
import threading
import weakref
from collections.abc import Collection, Generator, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace

import xarray as xr
import zarr

from bigkrr.data.data_file import DataFile, stamp_of
from bigkrr.data.files.array_files import copy_to_scratch
from bigkrr.data.tables.cube import CubeTable
from bigkrr.data.tables.table import Batch, ReadOptions
from bigkrr.errors import BigKRRError, InputError
from bigkrr.rows.zarr_rows import require_chunks
from bigkrr.runtime.budget import Budget
from bigkrr.runtime.scratch import Scratch
from bigkrr.storage.zarr_arrays import open_store

# The NetCDF and HDF5 libraries are not safe in threads, and xarray's own lock does not cover opening and closing.
NETCDF_LOCK = threading.RLock()


class NetcdfTable(CubeTable):
    """The file is open only while it is read. One that is remote or packed is first copied to scratch space."""

    def __init__(self, file: DataFile, wanted: Collection[str], options: ReadOptions, budget: Budget) -> None:
        self._file, path = file, file.path
        self._scratch = None
        if not file.place.is_local or file.member or file.compression:
            self._scratch = scratch = Scratch()
            with file.open() as content:
                size = copy_to_scratch(content, path := str(scratch.path / "cube.nc"), file.name, budget)
            weakref.finalize(self, budget.release_disk, size)
        with _explaining(file), NETCDF_LOCK:
            self._stored = xr.open_dataset(path, engine="netcdf4", decode_cf=False, cache=False)
        with self.opened():
            # Past the end of a classic file, the library reads zeros.
            if file.head().startswith(b"CDF") and os.path.getsize(path) < self._stored.nbytes:
                raise InputError(f"{file.name} is damaged: it ends before its last values. Copy it again.")
            super().__init__(self._stored, wanted, options, file.name)

    def stamp(self) -> Hashable | None:
        return None if self._scratch else stamp_of([self._file])

    @contextmanager
    def opened(self) -> Iterator[None]:
        with _explaining(self._file), NETCDF_LOCK:
            try:
                yield
            finally:
                self._stored.close()


class ZarrCubeTable(CubeTable):
    def __init__(self, file: DataFile, wanted: Collection[str], options: ReadOptions, budget: Budget) -> None:
        self._file, self._checked = file, set[str]()
        with self.opened():
            store = open_store(file.place, read_only=True)
            # Consolidated metadata is a listing that a later writer may not have brought up to date.
            self._group = zarr.open_group(store, mode="r", use_consolidated=False)
            stored = xr.open_dataset(store, engine="zarr", consolidated=False, decode_cf=False, cache=False)
            super().__init__(stored, wanted, options, file.name)

    def stamp(self) -> Hashable | None:
        metadata = "zarr.json" if self._group.metadata.zarr_format == 3 else ".zgroup"
        return stamp_of([replace(self._file, path=f"{self._file.path}/{metadata}")])

    @contextmanager
    def opened(self) -> Iterator[None]:
        with _explaining(self._file):
            yield

    def batches(self, names: Sequence[str], sections: range | None = None) -> Generator[Batch, None, None]:
        for name in sorted(set(names) - self._checked):
            self._checked.add(name)
            if self.variable(name).ndim > 1:  # A coordinate of one zero has no chunk either.
                require_chunks(self._group[name], f"{name} in {self.name}")
        return super().batches(names, sections)


@contextmanager
def _explaining(file: DataFile) -> Iterator[None]:
    try:
        with file.explaining():
            yield
    except BigKRRError:
        raise
    except (ValueError, RuntimeError, KeyError, TypeError) as error:
        raise InputError(f"xarray cannot read {file.name}: {file.place.hide_secrets(str(error))}") from None
