"""A small sales table, and the way from any source to its encoded rows."""

import numpy as np
import pandas as pd

from bigkrr.data.tables.table import PIECE_BYTES
from bigkrr.jobs.inputs import Inputs
from bigkrr.jobs.options import read_settings
from bigkrr.progress import Progress

PADDING = "x" * 1000  # In a column that is dropped, so that few rows fill a piece.


def make_sales(n=40, seed=0):
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "area": random.uniform(20, 2500, n).round(2),
            "change": random.integers(-9, 9, n).astype(float),
            "town": random.choice(["Oslo", "Bergen", "Tromsø"], n),
            "sold": pd.Timestamp("2024-01-01") + pd.to_timedelta(random.integers(0, 500_000, n), "min"),
        }
    )
    frame["price"] = (3 * frame.area + 400 * (frame.town == "Oslo") + random.normal(0, 20, n)).round(1)
    frame.loc[3, "area"] = np.nan
    return frame


def make_large_sales():
    """Several pieces' worth, each of which meets the towns in another order. A price tells its row."""
    frame = make_sales(360_000)
    frame.loc[:120_000, "town"] = frame.town[:120_001].replace("Bergen", "Tromsø")
    return frame.assign(price=frame.price + frame.index * 1e-7, day=np.arange(len(frame)) * 7 // 9000 % 97)


def sales_features(frame, training=None):
    """What the encoding should give, worked out with pandas."""
    training = frame if training is None else training

    def standardised(values):
        known = values(training)
        return ((values(frame) - known.mean()) / known.std(ddof=0)).fillna(0)

    return np.column_stack(
        [
            standardised(lambda rows: rows.area),
            standardised(lambda rows: rows.change),
            *(frame.town == town for town in ("Bergen", "Oslo", "Tromsø")),
            standardised(lambda rows: (rows.sold - pd.Timestamp(0)).dt.total_seconds()),
        ]
    )


def inputs(**options):
    return Inputs(read_settings(options), None, Progress())


def learn(data, labels=False, **options):
    return inputs(**options).training_set(data, labels)


def write(folder, text, name="table.csv"):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(text.encode() if isinstance(text, str) else text)
    return path


def write_pieces(folder, *columns, **cells):
    """A text file for each list of cells, which repeat down its column v until the file is a piece."""
    for number, own in enumerate(columns):
        lines = [f"{own[i % len(own)]};{i % 7}.5;{i % 11};{PADDING}\n" for i in range(PIECE_BYTES // 1000)]
        for line, cell in cells.get(f"in_{number}", {}).items():
            lines[line - 2] = f"{cell};0.5;1;\n"
        write(folder, "v;x;y;pad\n" + "".join(lines), f"part-{number}.csv")
    assert len(inputs().open(folder).pieces()) == len(columns)
    return folder
