"""Predictions, block by block. Neither the new rows nor the training rows are held whole."""

from collections.abc import Generator, Iterator
from contextlib import closing

import numpy as np
from scipy import sparse

from bigkrr.arrays import Block, Matrix, spans
from bigkrr.errors import InputError
from bigkrr.kernels.engine import WORTH_COMPILING, Engine
from bigkrr.kernels.features import FeatureMap, feature_map
from bigkrr.kernels.foreign import Precomputed
from bigkrr.kernels.operands import Operands
from bigkrr.model.function import Model
from bigkrr.operators.tiles.tiled import NOT_FINITE
from bigkrr.rows.blocks import RowBlocks
from bigkrr.rows.sources import MemoryRows, Rows
from bigkrr.runtime.calls import Runtime, unique_name
from bigkrr.runtime.passes import stream
from bigkrr.runtime.site import Site

BLOCK_BYTES = 16_000_000
TILE_ROWS = 2048
WAVE_ENTRIES = 2_000_000_000  # In one task: a few seconds, so that progress shows.


def predict(model: Model, Z: Rows, runtime: Runtime) -> Matrix:
    """(len(Z), n_targets)"""
    predictions = np.empty((len(Z), len(model.intercept)))
    for span, part in predict_in_parts(model, Z, runtime):
        predictions[span] = part
    return predictions


def predict_in_parts(model: Model, Z: Rows, runtime: Runtime) -> Iterator[tuple[slice, Matrix]]:
    """Rows of Z and their predictions, in order."""
    require_features(model, None if Z.is_vector else Z.shape[1])
    done = 0
    with closing((_kernel_waves if model.coef is None else _feature_waves)(model, Z, runtime)) as waves:
        for part in (part for wave in waves for part in wave):
            if not np.isfinite(part).all():
                raise InputError(NOT_FINITE)
            yield slice(done, done + len(part)), part + model.intercept
            done += len(part)


def require_features(model: Model, n_columns: int | None) -> None:
    if n_columns != model.n_features:
        found = "one dimension" if n_columns is None else f"{n_columns} features"
        raise InputError(f"X has {found}, but the model is expecting {model.n_features} features as input.")


def _feature_waves(model: Model, Z: Rows, runtime: Runtime) -> Generator[list[Matrix], None, None]:
    arguments = feature_map(model.kernel, model.n_features), model.coef
    most_blocks = max(BLOCK_BYTES // (8 * Z.block_rows() * len(model.intercept)), 1)
    yield from stream(
        runtime, "predicting", [Z], Z.block_rows(), _through_features, arguments, most_blocks=most_blocks
    )


def _kernel_waves(model: Model, Z: Rows, runtime: Runtime) -> Generator[list[Matrix], None, None]:
    rows = (
        MemoryRows(np.arange(model.n_features)[:, None])
        if isinstance(model.kernel, Precomputed)
        else model.rows
    )
    assert rows is not None
    support = RowBlocks(rows, min(TILE_ROWS, max(BLOCK_BYTES // rows.row_bytes, 1)))
    name, resources = unique_name("support"), runtime.resources()
    runtime.allow(resources.memory // 2, resources.disk)
    runtime.provide(name, support)
    even_share = max(-(-len(Z) // resources.threads), 1 + 200_000 // len(rows))
    height = min(TILE_ROWS // 2, max(BLOCK_BYTES // Z.row_bytes, 1), even_share)
    engine = Engine(model.kernel, compiled=len(Z) * len(rows) > WORTH_COMPILING)
    try:
        yield from stream(
            runtime,
            "predicting",
            [Z],
            height,
            _through_kernel,
            (engine, name, support.size, np.ascontiguousarray(model.dual_coef)),
            needs=[(name, index) for index in range(len(support))],
            most_blocks=max(WAVE_ENTRIES // (height * len(rows)), 1),
        )
    finally:
        runtime.forget(name)


def _through_features(
    site: Site, blocks: Iterator[list[Block]], features: FeatureMap, coef: Matrix
) -> Matrix:
    height = min(features.rows_at_once, max(BLOCK_BYTES // (8 * features.width), 1))
    parts = (
        Z[span]
        for (Z,) in blocks
        for span in spans(Z.shape[0], Z.shape[0] if _is_thin(Z, features) else height)
    )
    return np.concatenate([features(part) @ coef for part in parts])


def _is_thin(Z: Block, features: FeatureMap) -> bool:
    """Sparse rows that stay sparse."""
    return sparse.issparse(Z) and type(features) is FeatureMap


def _through_kernel(
    site: Site,
    blocks: Iterator[list[Block]],
    engine: Engine,
    support: str,
    size: int,
    dual_coef: Matrix,
) -> Matrix:
    parts = []
    for (Z,) in blocks:
        parts.append(np.zeros((Z.shape[0], dual_coef.shape[1])))
        for index, span in enumerate(spans(len(dual_coef), size)):
            site.check()
            engine.multiply(Z, site.fetch(support, index), Operands(dual_coef[span], parts[-1]))
    return np.concatenate(parts)
