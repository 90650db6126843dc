"""Run a job on workers that SLURM starts."""

import argparse

import dask.config
from dask_jobqueue import SLURMCluster
from distributed import Client, Security

import bigkrr

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("job")
parser.add_argument("--jobs", type=int, required=True, help="how many workers to queue")
parser.add_argument("--cores", type=int, required=True, help="for each worker")
parser.add_argument("--memory", required=True, help="for each worker, such as 60GB")
parser.add_argument("--walltime", default="12:00:00", help="for each worker")
arguments = parser.parse_args()

if not Security().require_encryption:
    parser.error("without TLS any user of the cluster could run code as you. See README.md.")
bigkrr.Job.from_file(arguments.job).check()
private = "127.0.0.1:0"
with (
    dask.config.set({"bigkrr.patience": "1h"}),  # Workers wait in the queue.
    SLURMCluster(
        n_workers=arguments.jobs,
        cores=arguments.cores,
        processes=1,  # bigkrr's loops release the GIL, and threads share their rows.
        memory=arguments.memory,
        walltime=arguments.walltime,
        log_directory="logs",
        protocol="tls://",
        security=Security(),
        scheduler_options={"dashboard_address": private},
        worker_extra_args=["--dashboard-address", private],
    ) as cluster,
    Client(cluster) as client,
):
    print(bigkrr.Job.from_file(arguments.job, client=client, progress=True).run().report_)
