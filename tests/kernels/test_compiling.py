"""The cache of machine code, on a copy of the package whose sources can change."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bigkrr

USER = """
import sys
from bigkrr.kernels.compiled.compiling import compiled
from bigkrr.kernels.compiled.strips import STRIP_ROWS
from bigkrr.other.constants import OFFSET

@compiled
def add(x):
    return x + STRIP_ROWS + OFFSET

assert add(1) == 1 + STRIP_ROWS + OFFSET
assert not (add.stats.cache_hits and "numba.np.linalg" in sys.modules)  # A part of the compiler.
print("cached" if add.stats.cache_hits else "compiled")
"""


@pytest.fixture
def package(tmp_path):
    copy = tmp_path / "bigkrr"
    shutil.copytree(Path(bigkrr.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    (copy / "other").mkdir()
    (copy / "other/user.py").write_text(USER)
    (copy / "other/constants.py").write_text("OFFSET = 1\n")
    return copy


def run(package):
    environment = os.environ | {"NUMBA_CACHE_DIR": str(package.parent / "cache"), "PYTHONPATH": ""}
    command = [sys.executable, "-c", "import bigkrr.other.user"]
    return subprocess.check_output(command, cwd=package.parent, env=environment, text=True).strip()


@pytest.mark.slow
def test_the_cache_follows_every_source(package):
    assert [run(package), run(package)] == ["compiled", "cached"]
    for name, line in [
        ("kernels/compiled/strips.py", "STRIP_ROWS += 1"),
        ("other/constants.py", "OFFSET = 7"),
    ]:
        with open(package / name, "a") as source:
            print(line, file=source)
        assert run(package) == "compiled"


@pytest.mark.slow
def test_a_damaged_or_unwritable_cache_costs_only_time(package):
    run(package)
    (file,) = package.parent.glob("cache/*/*.nbc")
    content = bytearray(file.read_bytes())
    content[content.index(b"\x7fELF") + 80 if b"\x7fELF" in content else 500] ^= 0xFF
    file.write_bytes(content)
    assert [run(package), run(package)] == ["compiled", "cached"]
    file.unlink()
    file.mkdir()
    assert run(package) == "compiled"
