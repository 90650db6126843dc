import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

from bigkrr.progress import Progress
from bigkrr.storage.folder import Folder
from bigkrr.storage.lease import heartbeat, lease


def test_a_second_run_waits_for_the_first(tmp_path):
    folder, is_waiting, order = Folder(tmp_path), threading.Event(), []

    def second():
        with lease(folder, Progress(lambda update: is_waiting.set())):
            order.append("second")

    thread = threading.Thread(target=second)
    with lease(folder, Progress()):
        thread.start()
        assert is_waiting.wait(30)
        order.append("first")
    thread.join()
    assert order == ["first", "second"]
    assert folder.names() == []


def test_no_two_hold_a_lease_at_once(tmp_path):
    def count(_):
        with lease(Folder(tmp_path)):
            (tmp_path / "count").write_text((tmp_path / "count").read_text() + "+")

    (tmp_path / "count").touch()
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(count, range(40)))
    assert (tmp_path / "count").read_text() == 40 * "+"


def test_nobody_waits_for_a_dead_or_silent_lease(tmp_path):
    ended = subprocess.Popen([sys.executable, "-c", ""])
    ended.wait()
    with lease(Folder(tmp_path)):
        (path,) = tmp_path.iterdir()
    for beat in {**heartbeat(), "pid": ended.pid}, {**heartbeat(), "machine": "other", "time": 0.0}:
        path.write_text(json.dumps(beat))
        waits = []
        with lease(Folder(tmp_path), Progress(waits.append)):
            assert not waits
        assert not path.exists()
