"""The faults that `test_crash_recovery` injects into its training processes."""

import os
import resource
import signal
import sys
from pathlib import Path

import torch
from lightning import Callback

from flyvla import cli
from flyvla.storage.manifest import DirectoryFormat
from flyvla.training.validator import Validator


def run_cli(arguments, log_file):
    sys.argv = ["flyvla", *arguments]
    sys.stderr = log_file.open("w", buffering=1)
    cli.main()


def kill_process(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def kill_during_validation():
    Validator.update = kill_process


def kill_during_checkpoint_write():
    torch.save = lambda _, file: (file.write(b"half a checkpoint"), file.flush(), kill_process())


def kill_during_policy_write():
    DirectoryFormat.write_manifest = kill_process


def kill_between_policy_renames():
    rename = Path.rename
    Path.rename = lambda *paths: kill_process(rename(*paths))


def limit_file_size():
    """Simulate a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, resource.RLIM_INFINITY))


class FaultInjector(Callback):
    """Calls the function of this module that `fault` names, before the optimizer step `step` of `stage`."""

    def __init__(self, fault, stage, step):
        self.fault = fault
        self.position = (stage, step)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if (module.stage_name, trainer.global_step) == self.position:
            globals()[self.fault]()
