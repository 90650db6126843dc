from bigkrr.progress import Progress, Update, display


def test_steps_hold_their_inner_work_and_share_one_time_left():
    updates = []
    progress = Progress(updates.append)
    for step in range(3):
        with progress.within(f"trial {step}", step / 3, "best 0.8"), progress.within("fold", 0.5):
            progress.report("solving", 0.9, 7, 1e-3)
    progress.report("refitting")
    assert [update.iteration for update in updates].count(7) == 3
    updates = list(dict.fromkeys(update.step or update for update in updates))
    assert [update.phase for update in updates] == ["trial 0", "trial 1", "trial 2", "refitting"]
    assert [update.seconds_left is not None for update in updates] == [False, True, True, False]
    assert str(updates[0]) == "trial 0, 0%, best 0.8"


def test_a_log_has_no_line_twice_and_no_slivers_of_time(capsys):
    with display() as show:
        for update in [Update("planning")] * 3 + [Update("solving", 0.5, seconds_left=4e-4)]:
            show(update)
    assert capsys.readouterr().err == "planning\nsolving, 50%\n"
