"""Requeues a SLURM job after SIGUSR1. It imports no torch, so that the handler is installed before that slow import.

Lightning's handler exists only during `fit` under srun, and saves in the middle of a step. A signal during data
preparation or between stages would kill the job.
"""

import os
import signal
import subprocess
import threading

from flyvla.errors import require

REQUEUE_REQUESTED = threading.Event()


def install_requeue_handler() -> None:
    """In a SLURM job, make SIGUSR1 set `REQUEUE_REQUESTED` instead of terminating the process."""
    if "SLURM_JOB_ID" in os.environ:
        signal.signal(signal.SIGUSR1, lambda *_: REQUEUE_REQUESTED.set())


def requeue_job() -> None:
    """Ask SLURM to requeue this job, or only this task if the job is an array."""
    job_id = os.environ["SLURM_JOB_ID"]
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        job_id = f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    status = subprocess.run(["scontrol", "requeue", job_id], check=False).returncode
    require(status == 0, f"`scontrol requeue {job_id}` failed with status {status}. Submit the job again to resume.")
