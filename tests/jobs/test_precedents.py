"""An earlier model changes no answer where the new rows bring what its encoding lacks."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

from bigkrr import Job, KernelRidge

RANDOM = np.random.default_rng(0)
ROWS = pd.DataFrame(
    {"x": RANDOM.normal(size=120), "town": ["Oslo", "Bergen"] * 60, "z": 1.0, "blank": np.nan}
)
IS_NEW = ROWS.index >= 80
CHANGES = {
    "levels": {"town": ROWS.town.mask(IS_NEW, "Bodø")},
    "constant": {"z": np.where(IS_NEW, 2.0, 1.0)},
    "empty": {"blank": np.where(IS_NEW, ROWS.x**2, np.nan)},
    "gaps": {"z": np.where(IS_NEW, np.nan, 1.0)},
}


def grown(change):
    return ROWS.assign(**CHANGES[change], y=ROWS.x + 3 * IS_NEW)


@pytest.mark.parametrize("change", CHANGES)
def test_an_estimator_encodes_afresh(change):
    rows = grown(change)
    earlier, fresh = Job(rows[:80], target="y").run(), Job(rows, target="y").run()
    warm = earlier.set_params(warm_start=True).fit(rows, rows.y)
    assert_allclose(warm.predict(rows), fresh.predict(rows), atol=1e-5)


def test_a_start_of_another_width_is_no_start():
    X, y = RANDOM.normal(size=(30, 3)), RANDOM.normal(size=30)
    model = KernelRidge(kernel="rbf", gamma="median", warm_start=True)
    fresh = model.fit(X, y).predict(X)
    assert_allclose(model.fit(X[:, :2], y).fit(X, y).predict(X), fresh)
