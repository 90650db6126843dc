"""A solve whose vectors are on the workers survives their coming and going."""

import re
import signal

import numpy as np
import pytest
import zarr

from bigkrr import FitInterrupted, KernelRidge
from tests import oracle
from tests.cluster.faults import kill_at_call

X, Y, _ = oracle.sample(12_000, p=2)
SOME = slice(0, None, 20)


def fit(data=(X, Y), **changes):
    settings = {"kernel": "abel", "gamma": 2, "gram": "tree", "fit_intercept": True}
    model = KernelRidge(1e-3, **settings, **changes).fit(*data)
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


def stop(update):
    if update.iteration == 3:
        raise FitInterrupted


def stored(folder):
    return [zarr.create_array(folder / name, data=values) for name, values in (("X", X), ("y", Y))]


@pytest.mark.parametrize("is_damaged", [False, True])
def test_the_workers_write_checkpoints_from_which_threads_resume(cluster, tmp_path, is_damaged):
    with pytest.raises(FitInterrupted):
        fit(stored(tmp_path), client=cluster.client, workdir=tmp_path / "work", progress=stop)
    arrays = list(tmp_path.glob("work/*/solve-*/iterate-*"))
    assert 1 <= len(arrays) <= 3
    assert all(zarr.open_array(array).shape == (len(X), 1) for array in arrays)
    for array in arrays if is_damaged else ():
        (array / "c" / "1" / "0").unlink()
    model = KernelRidge(
        1e-3, kernel="abel", gamma=2, gram="tree", fit_intercept=True, workdir=tmp_path / "work"
    )
    assert model.fit(X, Y).report_.resumed_from == (0 if is_damaged else 3)
    np.testing.assert_allclose(model.predict(X[SOME]), fit().predict(X[SOME]), atol=1e-4)


def test_a_lost_worker_costs_the_steps_since_the_stored_checkpoint(cluster, tmp_path, log):
    name = cluster.addresses().popitem()[0]
    kill = once(lambda u: u.iteration == 3, lambda: cluster.kill(name))
    fit(stored(tmp_path), client=cluster.client, workdir=tmp_path / "work", progress=kill)
    assert any(f"goes on from iteration {step}" in log.text for step in (1, 2, 3))


def test_a_finished_solve_does_without_its_stored_iterate(cluster, tmp_path):
    def lose():
        chunks = list(tmp_path.glob("*/solve-*/iterate-*/c/0/0"))
        assert chunks
        for chunk in chunks:
            chunk.unlink()

    fit(client=cluster.client, workdir=tmp_path, progress=once(lambda u: "exact" in u.phase, lose))


@pytest.mark.parametrize("is_changed", [False, True])
def test_rows_are_sent_only_if_their_store_no_longer_has_them(cluster, tmp_path, is_changed):
    def change():
        rows[5] += is_changed
        before.append(n_sent())

    def n_sent():
        logs = cluster.client.run(lambda dask_worker: str(dask_worker.state.log))
        return len(set(re.findall(r"bigkrr-send-\w+", "".join(logs.values()))))

    def is_built(update):
        return update.phase == "preconditioning"

    (rows, targets), before, after = stored(tmp_path), [], []
    first, last = once(lambda u: "tree" in u.phase, change), once(is_built, lambda: after.append(n_sent()))
    fit((rows, targets), client=cluster.client, progress=lambda update: (first(update), last(update)))
    assert after[0] - before[0] == is_changed
