"""What a fit reads from a source, seen through the public names."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
from click.testing import CliRunner

import bigkrr
from bigkrr.cli import main

SPARK = Path(__file__).parent / "fixtures/spark"  # write.py, there, says what they hold.


def fitted(data, **options):
    """A kernel model keeps its training rows, which are not scaled here."""
    return bigkrr.Job(data=data, **{"kernel": "rbf", "standardize": False, **options}).run()


def rows_read(data, **options):
    """Fails on any warning about the source."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(left out|lacks|deleted rows)")
        return np.asarray(fitted(data, **options).X_fit_)


def make_frame(n=12, seed=0):
    return pd.DataFrame(np.random.default_rng(seed).normal(size=(n, 3)).round(4), columns=["a", "b", "y"])


def command(*words):
    result = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def predicted(model, data, *flags):
    out = Path(model).with_name("predicted.parquet")
    command("predict", model, data, "--out", out, "--overwrite", *flags)
    return pd.read_parquet(out)
