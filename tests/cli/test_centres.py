import json

import numpy as np
import pandas as pd
from click.testing import CliRunner

from bigkrr.cli import main
from tests import oracle


def bigkrr(line):
    result = CliRunner().invoke(main, line.split(), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


def test_a_table_on_centres(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    X, y, _ = oracle.sample(800)
    pd.DataFrame(X, columns=list("abc")).assign(y=y, kind=np.where(y > 0, "up", "down")).to_parquet(
        "t.parquet"
    )
    fit = "t.parquet --target y --drop kind --gamma 0.8 --no-standardize --route centres --max-distance 0.005"
    assert json.loads(bigkrr(f"plan {fit} --json").stdout)["route"] == "centres"
    assert "It is approximate: on " in bigkrr(f"fit {fit} --out model").output
    report = json.loads(bigkrr("inspect model --json").stdout)["report"]
    assert "of the approximation" in bigkrr("predict model t.parquet --std --out p.csv").stderr
    K = oracle.gram(X, X, "rbf", gamma=0.8)
    c, b = oracle.solve(K, y, 0.1, fit_intercept=True)
    gap = pd.read_csv("p.csv").iloc[:, 0] - (K @ c + b)
    assert np.sqrt(np.mean(gap**2)) / y.std() <= report["distance"] <= 0.005

    rest = "t.parquet --target kind --drop y --route centres --n-centres 40 --kernel rbf --json"
    for command in ("fit --loss logistic", "tune --gamma 0.2"):
        bigkrr(f"{command} {rest} --out classes --overwrite")
        assert json.loads(bigkrr("inspect classes --json").stdout)["report"]["n_centres"] == 40
        assert json.loads(bigkrr("score classes t.parquet --json").stdout)["accuracy"] > 0.9
