"""Ways for a worker to die at a chosen moment. Workers import this, so it imports little."""

import os
import signal
import sys
import threading

from distributed import WorkerPlugin


class SignalInside(WorkerPlugin):
    """Signals its own worker as that begins its `count`th task of this label."""

    def __init__(self, label, count, number):
        self.prefix, self.left, self.number = f"bigkrr-{label}", count, number

    def transition(self, key, start, finish, **_):
        if finish == "executing" and key[0].rpartition("-")[0] == self.prefix and key[1]:
            self.left -= 1
            if self.left == 0:
                threading.Timer(0.001, os.kill, (os.getpid(), self.number)).start()


def doom(cluster, address, *when):
    async def install(dask_worker):
        await dask_worker.plugin_add(SignalInside(*when), name=str(when))

    cluster.client.run(install, workers=[address])


def kill_at_call(count, dask_worker):
    """Kill this worker as it begins its `count`th remote call from now."""
    run, calls = dask_worker.handlers["run"], []

    async def watched(comm, **message):
        calls.append(None)
        if len(calls) == count:
            threading.Timer(0.001, os.kill, (os.getpid(), signal.SIGKILL)).start()
        return await run(comm, **message)

    dask_worker.handlers["run"] = watched


def kill_at_tile(count):
    """Kill this process as it is about to put its `count`th tile in place."""
    renamed = []

    def watch(event, arguments):
        if event == "os.rename" and "/gram-" in str(arguments[1]) and "/c/" in str(arguments[1]):
            renamed.append(arguments[1])
            if len(renamed) == count:
                os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(watch)
