import json

from benchmarks import tuning


def test_it_runs_small(capsys):
    tuning.main(["--sklearn-seconds", "2"])
    result = json.loads(capsys.readouterr().out)
    assert result["folds"]["times_as_fast"] == 200 / result["folds"]["search_seconds"]
    assert min(result["holdout"]["fits"], result["primal"]["fits"], result["losses"]["logistic"]["fits"]) > 0
    assert result["losses"]["huber_clean_test_rmse"] < result["losses"]["ridge_clean_test_rmse"]
