"""Which columns become features: all that tell of the target, and no ID."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from bigkrr import InputError, Job
from bigkrr.data.training.identifiers import may_be_id
from bigkrr.kernels import Gaussian, Periodic
from tests.tables import inputs, learn


def shops(n=600, n_levels=60, seed=0):
    random = np.random.default_rng(seed)
    shop, x = random.integers(n_levels, size=n), random.normal(size=n)
    effect = np.random.default_rng(9).normal(size=n_levels)[shop]
    return pd.DataFrame({"x": x, "shop": [f"s{code}" for code in shop], "y": effect + 0.1 * x}), effect


def names_used(frame, labels=False, **options):
    return learn(frame, labels, target="y", **options).encoding.names


@pytest.mark.parametrize("case", ["numbers", "alone", "classes", "slopes"])
def test_text_of_many_levels_is_used_by_default(case):
    def rows(seed):
        frame, effect = shops(900, seed=seed)
        y = {"alone": effect, "classes": np.where(effect > 0, "up", "down"), "slopes": effect * frame.x}
        frame = frame.assign(y=y.get(case, frame.y))
        return frame.drop(columns="x") if case in ("alone", "classes") else frame

    model, new = Job(rows(0), target="y").run(), rows(1)
    assert model.score(new, new.y) > (0.6 if case == "slopes" else 0.9)
    assert model.model_.link is None


def test_more_levels_than_a_column_may_have_features():
    frame, effect = shops(330_000, 110_000)
    X = learn(frame, target="y", categorical="shop").train.X.read()
    assert X.shape[1] == 2
    assert np.corrcoef(X[:, 1], effect)[0, 1] > 0.85


def test_without_a_target_levels_that_recur_are_one_hot():
    frame = shops()[0].drop(columns="y").assign(remark=[f"r{row}" for row in range(600)])
    X = inputs().training_set(frame, None, needs_target=False).train.X.read()
    assert_array_equal(X[:, 1:], pd.get_dummies(frame.shop))


@pytest.mark.parametrize("value", ["yes", True, 1, 0, 250.5])
def test_one_value_or_blank_is_a_feature(value):
    is_filled = np.arange(30) % 3 == 0
    frame = pd.DataFrame({"flag": [value if one else None for one in is_filled], "y": 1.0 * is_filled})
    data = learn(frame, target="y")
    assert_array_equal(data.train.X.read()[:, 0], is_filled if value else ~is_filled)
    assert_array_equal(data.encoding.apply(frame), data.train.X.read())


@pytest.mark.parametrize("split", ["shuffled", "time"])
def test_a_copy_does_not_hand_a_row_its_own_target(split):
    frame = shops(300, 100)[0].assign(remark=[f"r{row}" for row in range(300)])
    frame.y += np.random.default_rng(1).normal(0, 0.5, 300)
    data = learn(pd.concat([frame] * 3), target="y", split=split)
    assert data.encoding.names == ("x", "shop")
    X = data.train.X.read().reshape(3, 300, -1)
    assert_array_equal(X[0], X[2])


def test_the_names_of_ids():
    ids = [
        "id",
        "ID",
        "row_id",
        "customerId",
        "Order No",
        "index",
        "uuid",
        "key",
        "userid",
        "movieid",
        "S.No.",
        "Row #",
        "SK_ID_CURR",
    ]
    others = [
        "width",
        "humidity",
        "acid",
        "valid",
        "t",
        "year",
        "week no",
        "atomic_number",
        "heat_index",
        "monkey",
        "NO2",
        "amountpaid",
    ]
    assert [name for name in ids + others if may_be_id(name)] == ids


def sorted_rows(n=40):
    random = np.random.default_rng(0)
    x = random.normal(size=n)
    return pd.DataFrame({"x": x, "y": x + random.normal(size=n)}).sort_values("y", ignore_index=True)


@pytest.mark.parametrize("copies", [1, 3])
@pytest.mark.parametrize(
    "ids",
    [
        np.arange(40),
        [str(row) if row % 7 else f"C{row}" for row in range(40)],
        np.arange(40) * 37 % 41,
        10**18 + np.arange(40),
        [f"c{row}" for row in range(40)],
    ],
)
def test_an_id_is_left_out_unless_it_is_named(ids, copies):
    frame = pd.concat([sorted_rows().assign(customerId=ids)] * copies)
    assert names_used(frame) == ("x",)
    if str(ids[0]) != str(10**18):
        assert names_used(frame, features="x,customerId") == ("x", "customerId")


def test_an_id_is_left_out_of_a_frame_with_its_targets_beside_it():
    frame = sorted_rows().assign(id=range(40))
    assert learn(frame[["id", "x"]], y=frame.y).encoding.names == ("x",)
    assert learn(frame[["id", "x"]], y=frame.y, features="x,id").encoding.names == ("x", "id")


def test_an_id_that_recurs_is_a_feature():
    frame = sorted_rows().assign(store_id=np.arange(40) % 4)
    assert names_used(frame) == ("x", "store_id")


def test_a_counter_in_the_order_of_the_target():
    frame, count = sorted_rows(), np.arange(1, 41)
    for labels, rows in ((False, frame), (None, frame.assign(y=np.where(frame.y > 0, "up", "down")))):
        with pytest.raises(InputError, match=r'(?s)"position" counts the rows.*--drop position.*--features'):
            names_used(rows.assign(position=count), labels)
    assert names_used(frame.assign(position=count), features="x,position") == ("x", "position")
    assert names_used(frame.assign(year=1980 + count)) == ("x", "year")
    assert names_used(frame.assign(size=count, y=count**2)) == ("x", "size")
    with pytest.raises(InputError, match='"position" counts the rows'):
        names_used(frame.assign(position=1000 + np.cumsum(count % 7 + 1)))


@pytest.mark.parametrize("name", ["NO", "ID_mm", "Index", "score", "0"])
def test_a_measurement_is_no_id_for_its_name_or_for_deciding_the_target(name):
    random = np.random.default_rng(0)
    frame = pd.DataFrame({name: random.permutation(5000)[:200], "x": random.normal(size=200)})
    assert names_used(frame.assign(y=np.where(frame[name] > 3000, "pass", "fail")), None) == (name, "x")


def test_a_counter_beside_a_running_total_is_a_feature_unless_it_is_named_as_one():
    random = np.random.default_rng(0)
    frame = pd.DataFrame({"x": random.normal(size=200), "y": random.poisson(5, 200).cumsum()})
    assert names_used(frame.assign(km=range(200))) == ("x", "km")
    assert names_used(frame.assign(case=np.arange(200) * 17)) == ("x",)


def test_a_kernel_keeps_its_columns_and_their_units():
    frame = sorted_rows().assign(id=range(40), one=1.0)
    kernel = Periodic().on("id") * Gaussian().on(["x", "one"])
    assert_allclose(learn(frame, target="y", kernel=kernel).train.X.read()[:, 1], frame.id)


@pytest.mark.parametrize("as_table", [True, False])
@pytest.mark.parametrize("options", [{}, {"holdout": 0.25}, {"loss": "logistic"}])
def test_rows_of_no_weight_change_nothing(as_table, options):
    frame = sorted_rows().assign(w=np.arange(40) % 3 + 1, town=["a", "b"] * 20)
    frame.y = frame.y.gt(0).astype(int) if "loss" in options else frame.y
    idle = frame[:5].assign(x=5000.0, y=-9999, w=0, town="c")

    def fitted(rows):
        given = {"target": "y", "weight": "w"} if as_table else {"y": rows.y, "weight": rows.w}
        job = Job(rows if as_table else rows[["x"]].to_numpy(), **given, **options)
        return job.run().predict(frame if as_table else frame[["x"]].to_numpy()), job.holdout_scores

    (predicted, scores), (wanted, wanted_scores) = fitted(pd.concat([idle, frame, idle])), fitted(frame)
    assert_array_equal(predicted, wanted)
    assert scores == wanted_scores
