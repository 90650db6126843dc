"""A solve whose vectors are on the workers survives their coming and going."""

import re
import signal

import numpy as np
import pytest

from bigkrr import FitInterrupted, KernelRidge
from tests import oracle
from tests.cluster.faults import kill_at_call

X, Y, _ = oracle.sample(12_000, p=2)
SOME = slice(0, None, 20)


def fit(**changes):
    settings = {"kernel": "abel", "gamma": 2, "gram": "tree", "fit_intercept": True}
    model = KernelRidge(1e-3, **settings, **changes).fit(X, Y)
    c = model.dual_coef_
    fitted = oracle.gram(X[SOME], X, "abel", gamma=2) @ c + model.intercept_
    assert np.linalg.norm(Y[SOME] - fitted - 1e-3 * c[SOME]) < 2e-6 * np.linalg.norm(Y[SOME])
    assert [step for step, _ in model.history_] == list(range(1, model.report_.n_iter + 1))
    return model


def once(is_time, action):
    pending = [action]
    return lambda update: is_time(update) and pending and pending.pop()()


@pytest.mark.parametrize(("phase", "call"), [("building the tree", 2), ("preconditioning", 3)])
def test_a_worker_is_killed_while_it_builds(cluster, phase, call):
    name, address = cluster.addresses().popitem()
    kill = once(lambda u: u.phase == phase, lambda: cluster.client.run(kill_at_call, call, workers=[address]))
    fit(client=cluster.client, progress=kill)
    assert cluster.workers[name].poll() == -signal.SIGKILL


def test_a_worker_that_is_killed_within_a_step_costs_the_steps_since_the_checkpoint(cluster, log):
    name, address = cluster.addresses().popitem()
    kill = once(lambda u: u.iteration == 3, lambda: cluster.client.run(kill_at_call, 3, workers=[address]))
    fit(client=cluster.client, progress=kill)
    assert cluster.workers[name].poll() == -signal.SIGKILL
    assert any(f"goes on from iteration {step}" in log.text for step in (1, 2, 3))


def test_a_worker_is_killed_before_the_exact_rows_are_checked(cluster):
    name = cluster.addresses().popitem()[0]
    fit(client=cluster.client, progress=once(lambda u: "exact" in u.phase, lambda: cluster.kill(name)))
    assert name not in cluster.workers


def test_a_worker_that_joins_takes_blocks_and_costs_no_step(cluster, log):
    first = set(cluster.scale(2).values())
    leave = once(lambda u: u.phase == "building the tree", lambda: cluster.scale(1))
    join = once(lambda u: u.iteration == 2, lambda: cluster.scale(2))
    fit(client=cluster.client, progress=lambda update: (leave(update), join(update)))
    (new,) = set(cluster.addresses().values()) - first
    assert "bigkrr-send" in cluster.client.run(lambda dask_worker: str(dask_worker.state.log))[new]
    assert int(re.findall(r"goes on from iteration (\d+)", log.text)[-1]) >= 2


def test_a_stopped_fit_resumes_on_threads(cluster, tmp_path):
    def stop(update):
        if update.iteration == 3:
            raise FitInterrupted

    with pytest.raises(FitInterrupted):
        fit(client=cluster.client, workdir=tmp_path, progress=stop)
    model = KernelRidge(1e-3, kernel="abel", gamma=2, gram="tree", fit_intercept=True, workdir=tmp_path)
    assert model.fit(X, Y).report_.resumed_from == 3
    np.testing.assert_allclose(model.predict(X[SOME]), fit().predict(X[SOME]), atol=1e-4)
