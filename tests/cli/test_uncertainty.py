"""What only a real process shows."""

import signal
import subprocess
import sys

import numpy as np
import pytest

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


@pytest.mark.parametrize(
    ("prefix", "signals"), [([], ["SIGTERM"]), ([], ["SIGHUP"]), (["nohup"], ["SIGHUP", "SIGTERM"])]
)
@pytest.mark.slow
def test_a_signal_stops_a_fit_with_a_message(tmp_path, prefix, signals):
    X = np.random.default_rng(0).normal(size=(20_000, 3))
    np.savez(tmp_path / "data.npz", X=X, y=np.sin(X).sum(axis=1))
    command = [
        *prefix,
        *COMMAND,
        "fit",
        "data.npz",
        "--out",
        "model",
        "--workdir",
        "work",
        "--gram",
        "recompute",
    ]
    pipes = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
    with subprocess.Popen(command, cwd=tmp_path, text=True, **pipes) as process:
        assert any("planning" in update for update in process.stderr)
        for name in signals:
            process.send_signal(signal.Signals[name])
        rest = process.stderr.read()
    assert process.returncode == 1
    assert f"Stopped by {signals[-1]}. Run the same command to resume." in rest
    assert "Traceback" not in rest
    assert not (tmp_path / "model").exists()
