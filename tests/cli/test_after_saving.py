"""A model that has been saved is never called a failure, and a hold-out is scored within the time."""

import signal
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import bigkrr
from bigkrr.data.encoding.array_encoding import ArrayEncoding
from bigkrr.data.encoding.encoding import Target
from bigkrr.data.training.training_set import Examples, TrainingSet
from bigkrr.jobs.scores import score_holdout
from bigkrr.rows.sources import MemoryRows
from tests.cli.running import bigkrr as command

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(400_000, 5))
y = np.sin(X[:, 0]) + 0.1 * RANDOM.normal(size=len(X))


@pytest.mark.slow
def test_a_signal_during_the_scoring(tmp_path):
    np.savez(tmp_path / "data.npz", X=X, y=y)
    line = [sys.executable, "-m", "bigkrr", "fit", "data.npz", "--holdout", "0.98", "--out", "model"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    with subprocess.Popen([*line, "--workdir", "work"], cwd=tmp_path, text=True, **pipes) as process:
        assert any("scoring" in update for update in process.stderr)
        process.send_signal(signal.SIGTERM)
        errors, printed = process.stderr.read(), process.stdout.read()
    assert (process.returncode, printed.splitlines()[-1]) == (0, "Saved model.")
    assert "held-out rows were not scored. Stopped by SIGTERM" in errors
    assert bigkrr.Submission(tmp_path / "work").result().score(X[:100], y[:100]) > 0.9


def test_a_plot_that_cannot_be_written(tmp_path, monkeypatch):
    def full(*_, **__):
        raise OSError(28, "No space left on device")

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", full)
    np.savez("data.npz", X=X[:50], y=y[:50])
    found = command("tune data.npz --kernel linear --plot curves.png --out model --json")
    assert any("the plot was not drawn" in warning for warning in found["warnings"])
    assert bigkrr.load(found["out"]).report_.n_samples == 50


def test_a_hold_out_is_sampled_when_the_time_is_up():

    order = np.argsort(y[:20_000])
    rows = Examples(MemoryRows(X[order]), MemoryRows(y[order]))
    data = TrainingSet(rows, rows, ArrayEncoding(5, None, None, Target.unnamed(1)))
    model = SimpleNamespace(predict_encoded=lambda block: np.sin(block[:, 0]))
    whole = score_holdout(model, data, 1e6)
    assert (whole["n_samples"], whole["rmse"]) == (
        20_000,
        pytest.approx(np.std((y - np.sin(X[:, 0]))[order]), 1e-3),
    )
    with pytest.warns(UserWarning, match="only 2,000 of 20,000"):
        assert score_holdout(model, data, 0)["r2"] == pytest.approx(whole["r2"], abs=0.01)
