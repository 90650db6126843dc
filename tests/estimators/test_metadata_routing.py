"""With scikit-learn's metadata routing on, groups and weights reach a search as they reach `RidgeCV`."""

import numpy as np
import pytest
import sklearn
from numpy.testing import assert_allclose
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GroupKFold, KFold, cross_validate
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from bigkrr import AutoKernelRidge, KernelRidgeCV

pytestmark = pytest.mark.filterwarnings("ignore:The best .* edge of its grid")
RANDOM = np.random.default_rng(0)
X, GROUPS = RANDOM.normal(size=(60, 8)), np.arange(60) % 6
y = X[:, 0] + RANDOM.normal(size=6)[GROUPS] + RANDOM.normal(size=60)
ALPHAS = [0.1, 3, 30, 300]


@pytest.fixture(autouse=True)
def _routing():
    with sklearn.config_context(enable_metadata_routing=True):
        yield


@pytest.mark.parametrize(
    ("inner", "outer"), [(GroupKFold(2), KFold(3)), (GroupKFold(2), GroupKFold(3)), (KFold(2), GroupKFold(3))]
)
@pytest.mark.parametrize("wrap", [lambda model: model, lambda model: make_pipeline(StandardScaler(), model)])
def test_groups_go_to_the_splitters_that_ask_for_them(inner, outer, wrap):
    ours = KernelRidgeCV(ALPHAS, cv=inner, kernel="linear", fit_intercept=True)
    found, wanted = (
        cross_validate(wrap(model), X, y, cv=outer, params={"groups": GROUPS})["test_score"]
        for model in (ours, RidgeCV(ALPHAS, cv=inner))
    )
    assert_allclose(found, wanted, atol=1e-6)


def test_weights_beside_groups_and_a_request_under_another_name():
    weights, cv = RANDOM.uniform(0.5, 2, 60), GroupKFold(2).set_split_request(groups="shops")
    model = KernelRidgeCV(ALPHAS, cv=cv, kernel="linear").set_fit_request(sample_weight=True)
    model.set_score_request(sample_weight=False)
    routed = make_pipeline(model).fit(X, y, shops=GROUPS, sample_weight=weights)[0]
    direct = KernelRidgeCV(ALPHAS, cv=GroupKFold(2), kernel="linear").fit(X, y, weights, GROUPS)
    assert routed.best_score_ == direct.best_score_


def test_learning_takes_the_groups():
    routed = make_pipeline(AutoKernelRidge(kernel="linear")).fit(X, y, groups=GROUPS)[0]
    assert routed.best_score_ == AutoKernelRidge(kernel="linear").fit(X, y, groups=GROUPS).best_score_
