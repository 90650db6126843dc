from datetime import timedelta

import pytest

from bigkrr import InputError
from bigkrr.runtime.waiting import parse_seconds


@pytest.mark.parametrize(
    "duration",
    [600, "600", "6e2", "10min", "10 Mins", "10m", "600sec", "9m 60s", "0.125h150s", timedelta(minutes=10)],
)
def test_ten_minutes(duration):
    assert parse_seconds(duration, "time") == 600


@pytest.mark.parametrize("duration", ["", "m", "soon", "10 parsecs", "1h30", "-5s", 0, True, "1e999", "1,5h"])
def test_what_is_no_duration(duration):
    with pytest.raises(InputError, match="time must be a positive time"):
        parse_seconds(duration, "time")
