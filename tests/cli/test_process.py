"""What only a real process shows."""

import signal
import subprocess
import sys

import numpy as np

from bigkrr import __version__

COMMAND = [sys.executable, "-m", "bigkrr"]


def test_help_and_version_import_nothing_numerical():
    for arguments, expected in (["--version"], __version__), (["fit", "--help"], "--memory-limit"):
        result = subprocess.run(
            [sys.executable, "-X", "importtime", *COMMAND[1:], *arguments],
            capture_output=True,
            text=True,
            check=True,
        )
        assert expected in result.stdout
        assert "numpy" not in result.stderr


def test_sigterm_stops_a_fit_with_a_message(tmp_path):
    X = np.random.default_rng(0).normal(size=(20_000, 3))
    np.savez(tmp_path / "data.npz", X=X, y=np.sin(X).sum(axis=1))
    command = [*COMMAND, "fit", "data.npz", "--out", "model", "--workdir", "work", "--gram", "recompute"]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert any("planning" in update for update in process.stderr)
        process.send_signal(signal.SIGTERM)
        rest = process.stderr.read()
    assert process.returncode == 1
    assert "Stopped by SIGTERM. Run the same command to resume." in rest
    assert "Traceback" not in rest
    assert not (tmp_path / "model").exists()
