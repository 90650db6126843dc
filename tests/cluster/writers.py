"""Small outputs of each kind, for other processes to write."""

import io
import itertools
import multiprocessing
import os
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import zarr
from zarr.core.buffer.cpu import Buffer

from bigkrr import InputError, KernelRidge, load
from bigkrr.data.files.writing import write_predictions
from bigkrr.runtime.budget import Budget
from bigkrr.storage.folder import Folder

X = np.arange(1.0, 7)[:, None]


def processes():
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([__name__, "s3fs", "paramiko"])
    return context


@cache
def constant_model(value):
    return KernelRidge(fit_intercept=True).fit(X, np.full(len(X), float(value)))


def write(store, name, value, overwrite=True, meanwhile=lambda: None):
    """An output from which `read` gets this value."""

    def batches():
        yield pa.table({"y": [float(value)] * 3})
        meanwhile()
        yield pa.table({"y": [float(value)] * 3})

    out = Folder(f"{store.url}/{name}", store.options)
    if name == "model":
        constant_model(value).save(f"{store.url}/{name}", store.options, overwrite)
    elif name == "gram":

        def tell(update):
            if update.phase.startswith("building"):
                meanwhile()

        model = KernelRidge(tile_size=3, storage_options=store.options, progress=tell)
        model.write_gram(np.full((6, 1), value**0.5), out.location, overwrite=overwrite)
    else:
        write_predictions(batches(), out, True, Budget(), overwrite)


def read(store, name):
    """The one value of a whole output, as another program finds it."""
    if name == "model":
        values = load(f"{store.url}/{name}", storage_options=store.options).predict(X)
    elif name.endswith(".csv"):
        values = pd.read_csv(io.BytesIO(store.files()[name])).y
    else:
        files = {key: Buffer.from_bytes(content) for key, content in store.files().items()}
        values = zarr.open_array(files, path=name, mode="r")[...]
    (value,) = np.unique(np.round(values, 6))
    assert len(values) == 6
    return value


def try_writing(*arguments):
    try:
        write(*arguments)
    except InputError as error:
        return str(error)


def write_and_die(store, name, value, last_move):
    """End without any cleaning, just before or after one of the moves that publish an output."""
    moments, move = itertools.count(), Folder.move

    def fatal_move(source, target):
        for step in (lambda: move(source, target), lambda: None):
            if ".partial" not in target.location and next(moments) == last_move:
                os._exit(9)
            step()

    Folder.move = fatal_move
    write(store, name, value)
