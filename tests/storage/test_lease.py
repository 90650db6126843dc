import json
import subprocess
import sys
import threading

from bigkrr.progress import Progress
from bigkrr.storage.folder import Folder
from bigkrr.storage.lease import LEASE, heartbeat, lease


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


def test_nobody_waits_for_a_dead_silent_or_damaged_lease(tmp_path):
    ended = subprocess.Popen([sys.executable, "-c", ""])
    ended.wait()
    dead, silent = {**heartbeat(), "pid": ended.pid}, {**heartbeat(), "machine": "other", "time": 0.0}
    for content in (json.dumps(dead), json.dumps(silent), '{"pid": "', "[]"):
        (tmp_path / LEASE).write_text(content)
        waits = []
        with lease(Folder(tmp_path), Progress(waits.append)):
            assert not waits
