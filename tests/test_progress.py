import time

import pytest

from bigkrr.progress import Progress, Update, display


@pytest.fixture
def clock(monkeypatch):
    """A list whose one entry is the time."""
    now = [0.0]
    monkeypatch.setattr(time, "monotonic", lambda: now[0])
    return now


def test_steps_hold_their_inner_work_and_share_one_time_left(clock):
    updates = []
    progress = Progress(updates.append)
    for step in range(3):
        with progress.within(f"trial {step}", step / 3, "best 0.8"), progress.within("fold", 0.5):
            progress.report("solving", 0.9, 7, 1e-3)
        clock[0] += 10
    progress.report("refitting")
    assert [update.iteration for update in updates].count(7) == 3
    assert list(dict.fromkeys(str(update.step or update) for update in updates)) == [
        "trial 0, 0%, best 0.8",
        "trial 1, 33%, best 0.8, 20 s left",
        "trial 2, 67%, best 0.8, 10 s left",
        "refitting",
    ]


def test_a_step_lasts_as_long_as_its_inner_work_and_an_end_that_has_passed_is_unknown(clock):
    updates = []
    progress = Progress(updates.append)
    with progress.within("learning", 0):
        clock[0] += 130
    with progress.within("fitting", 10 / 11):
        clock[0] += 60
        progress.pulse()
        assert str(updates[-1]) == "fitting, 91%"
        with progress.expecting(6 * 3600):
            progress.report("preconditioning", 0)
            assert str(updates[-1].step) == "fitting, 91%, 6.0 h left"
    with progress.within("fitting", 0.99, is_even=False):
        assert updates[-1].seconds_left is None
    with progress.within("fitting", seconds_left=50):
        assert str(updates[-1]) == "fitting, 50 s left"


def test_a_phase_tells_the_time_left_of_its_fit_or_says_that_it_does_not(clock):
    updates = []
    progress = Progress(updates.append)

    def after(seconds, phase, fraction):
        clock[0] += seconds
        progress.report(phase, fraction)
        return str(updates[-1]).partition("%")[2].removeprefix(", ")

    assert [after(0, "reading", 0.5), after(13, "reading", 0.75)] == ["", "13 s left in this phase"]
    assert [after(900, "reading", 0), after(20, "reading", 0.5)] == ["", "20 s left in this phase"]
    with progress.expecting(6 * 3600, "solving"):
        assert after(0, "preconditioning", 0) == after(13, "preconditioning", 0.5) == "6.0 h left"
        assert after(0, "solving", 0) == after(1, "solving", 0.2) == "6.0 h left"
        assert after(50, "solving", 0.5) == "83 s left"  # By its later pace.


def test_a_log_has_no_line_twice_and_no_slivers_of_time(capsys):
    with display() as show:
        for update in [Update("planning")] * 3 + [Update("solving", 0.5, seconds_left=4e-4)]:
            show(update)
    assert capsys.readouterr().err == "planning\nsolving, 50%\n"
