"""Predict the arrival delays of New York's flights of 2013, straight from the zipped CSV."""

import argparse
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

from benchmarks.cases import flights_file

FEATURES = "month,day,sched_dep_time,sched_arr_time,dep_delay,air_time,distance,origin,carrier"
TABLE = f"--target arr_delay --features {FEATURES} --missing drop"


def main(arguments: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.demo", description=__doc__)
    parser.add_argument("--rows", type=int, default=20_000, help="training rows for the exact fit")
    rows = parser.parse_args(arguments).rows
    steps = {
        "A learnt kernel, on all the flights": f"auto flights.csv.zip {TABLE} --holdout 0.2 --out learnt.zarr",
        f"That kernel exactly, on {rows:,} flights, with two worker processes and the Gram matrix in zarr": (
            f"fit flights.csv.zip {TABLE} --kernel learnt.zarr --max-rows {rows} --holdout 0.2 --workers 2 "
            "--gram zarr --solver cg --out dual.zarr"
        ),
        "The primal route: all the flights, a quadratic kernel, one pass over the rows": (
            f"fit flights.csv.zip {TABLE} --holdout 0.2 --kernel poly --degree 2 --route primal --out primal.zarr"
        ),
    }
    print("Data: nycflights13, by Hadley Wickham (CC0). Errors are in minutes.")
    with tempfile.TemporaryDirectory(prefix="bigkrr-demo-") as scratch:
        Path(scratch, "flights.csv.zip").symlink_to(flights_file())
        for title, flags in steps.items():
            command = f"bigkrr {flags}"
            print(f"\n{title}\n$ {command}", flush=True)
            if status := subprocess.call([sys.executable, "-m", *shlex.split(command)], cwd=scratch):
                return status
    print("\nThe models and the scratch data have been removed.")
    return 0


if __name__ == "__main__":
    sys.exit(main())
