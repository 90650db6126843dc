"""What only a real process shows."""

import json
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


def test_sigterm_checkpoints_and_the_same_command_resumes(tmp_path):
    X = np.random.default_rng(0).normal(size=(1500, 3))
    np.savez(tmp_path / "data.npz", X=X, y=np.sin(X).sum(axis=1))
    line = "fit data.npz --out model --workdir work --json --alpha 1e-3"
    line += " --solver cg --gram zarr --precision float64 --rank 0 --tile-size 200"
    command = [*COMMAND, *line.split()]
    with subprocess.Popen(command, cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert any("iteration" in update for update in process.stderr)
        process.send_signal(signal.SIGTERM)
        rest = process.stderr.read()
    assert process.returncode == 1
    assert "Run the same command to resume" in rest
    assert "Traceback" not in rest
    assert not (tmp_path / "model").exists()
    report = json.loads(
        subprocess.run([*command, "--tol", "1e-2"], cwd=tmp_path, capture_output=True, check=True).stdout
    )
    assert (report["tiles_computed"], report["tiles_reused"]) == (0, 36)
