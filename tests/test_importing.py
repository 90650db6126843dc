import gc
import importlib
import sys
import weakref

import pytest

from bigkrr.importing import uncollected


class Circle:
    def __init__(self):
        self.itself = self


@pytest.mark.parametrize("is_enabled", [True, False])
@pytest.mark.parametrize("is_frozen", [True, False])
def test_an_import_leaves_the_collector_as_the_program_set_it(is_enabled, is_frozen, monkeypatch, request):
    request.addfinalizer(lambda: (gc.unfreeze(), gc.enable()))
    monkeypatch.delitem(sys.modules, "colorsys", raising=False)
    if not is_enabled:
        gc.disable()
    if is_frozen:
        gc.freeze()
    with uncollected():
        importlib.import_module("colorsys")
        garbage = weakref.ref(Circle())
    assert (gc.isenabled(), gc.get_freeze_count() > 0) == (is_enabled, is_frozen)
    gc.collect()
    assert garbage() is None
