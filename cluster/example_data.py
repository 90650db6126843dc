"""Write a small table for the example jobs: python example_data.py example.csv"""

import sys

import numpy as np
import pandas as pd

random = np.random.default_rng(0)
table = pd.DataFrame(random.uniform(-2, 2, (8000, 3)), columns=["a", "b", "c"])
table["y"] = np.sin(2 * table.a) * table.b + table.c**2 + random.normal(0, 0.1, len(table))
table.to_csv(sys.argv[1], index=False)
