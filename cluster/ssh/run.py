"""Run a job on hosts that SSH reaches."""

import argparse
import sys

from distributed import Client, Security, SSHCluster

import bigkrr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("job")
parser.add_argument("scheduler", help="the scheduler's host")
parser.add_argument("workers", nargs="+", help="the workers' hosts")
parser.add_argument("--python", default=sys.executable, help="the interpreter on the hosts")
arguments = parser.parse_args()

if not Security().require_encryption:
    parser.error("without TLS anyone could run code on these hosts. See README.md.")
bigkrr.Job.from_file(arguments.job).check()
private = {"protocol": "tls", "dashboard_address": "127.0.0.1:0"}
with (
    SSHCluster(
        [arguments.scheduler, *arguments.workers],
        remote_python=arguments.python,
        scheduler_options={"port": 0, **private},
        worker_options=private,
    ) as cluster,
    Client(cluster) as client,
):
    client.wait_for_workers(len(arguments.workers), timeout=120)
    print(bigkrr.Job.from_file(arguments.job, client=client, progress=True).run().report_)
