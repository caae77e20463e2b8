"""Starts a command's ranks with Lightning's launcher, or joins those of torchrun or SLURM."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path

import torch
from lightning import Fabric
from lightning.fabric.plugins.environments import (
    ClusterEnvironment,
    LightningEnvironment,
    SLURMEnvironment,
    TorchElasticEnvironment,
)
from lightning.fabric.strategies import DDPStrategy

from flyvla.console import console
from flyvla.distributed import SINGLE_PROCESS, DistributedContext, is_externally_launched
from flyvla.errors import UserError, require

# Ranks wait in a collective while a checkpoint is written. This allows 50 GB at 7 MB/s; torch's default for NCCL
# is 10 minutes.
COLLECTIVE_TIMEOUT = timedelta(hours=2)
RENDEZVOUS_VARIABLE = "FLYVLA_RENDEZVOUS"


@dataclass(frozen=True)
class Cluster:
    """The processes of a job, in the terms of a `Trainer`'s arguments."""

    environment_class: type[ClusterEnvironment] = LightningEnvironment
    devices_per_node: int = 1
    node_count: int = 1

    @property
    def world_size(self) -> int:
        return self.devices_per_node * self.node_count

    @staticmethod
    def detect(device_count: int) -> "Cluster":
        """Return the layout that a launcher has set, or else `device_count` processes on this machine."""
        if TorchElasticEnvironment.detect():
            devices_per_node = int(os.environ["LOCAL_WORLD_SIZE"])
            return _divide_ranks(TorchElasticEnvironment, int(os.environ["WORLD_SIZE"]), devices_per_node)
        if RENDEZVOUS_VARIABLE in os.environ:
            return Cluster(LightningEnvironment, int(os.environ["WORLD_SIZE"]))
        if is_externally_launched() and (task_count := int(os.environ.get("SLURM_NTASKS", 1))) > 1:
            require(
                "SLURM_NTASKS_PER_NODE" in os.environ,
                f"The SLURM job has --ntasks={task_count}. Lightning needs --ntasks-per-node instead.",
            )
            return _divide_ranks(SLURMEnvironment, task_count, task_count // int(os.environ["SLURM_NNODES"]))
        return Cluster(LightningEnvironment, device_count)

    @contextmanager
    def launch(self, device: str) -> Iterator[DistributedContext]:
        """Create the process group on `device`. Lightning starts each missing rank by rerunning the command line."""
        if self.world_size == 1:
            yield SINGLE_PROCESS
            return
        self._require_devices(device)
        fabric = Fabric(
            accelerator=device,
            devices=self.devices_per_node,
            num_nodes=self.node_count,
            strategy=DDPStrategy(timeout=COLLECTIVE_TIMEOUT),
            plugins=[self.environment_class()],
        )
        with ExitStack() as stack:
            if RENDEZVOUS_VARIABLE in os.environ or not self.environment_class().creates_processes_externally:
                self._launch_on_loopback(fabric, stack)
            fabric.launch()
            stack.callback(torch.distributed.destroy_process_group)
            distributed = DistributedContext.from_process_group()
            console.quiet = not distributed.is_global_zero
            with _report_lost_rank(distributed):
                distributed.wait_for_ranks()
                yield distributed
                distributed.wait_for_ranks()

    def _require_devices(self, device: str) -> None:
        require(device != "mps", "Several processes need CUDA GPUs, or machine.accelerator=cpu.")
        gpu_count = torch.cuda.device_count()
        require(
            device != "cuda" or self.devices_per_node <= gpu_count,
            f"{self.devices_per_node} processes per node need one GPU each, but {gpu_count} GPUs are visible.",
        )

    def _launch_on_loopback(self, fabric: Fabric, stack: ExitStack) -> None:
        """Meet through a file, since torch's default TCP store listens on every interface without authentication."""
        if RENDEZVOUS_VARIABLE not in os.environ:
            directory = stack.enter_context(tempfile.TemporaryDirectory())
            os.environ[RENDEZVOUS_VARIABLE] = Path(directory, "store").as_uri()
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo0" if sys.platform == "darwin" else "lo")
            torch.set_num_threads(max(1, torch.get_num_threads() // self.world_size))
            os.environ["OMP_NUM_THREADS"] = str(torch.get_num_threads())
        assert fabric.strategy.launcher
        fabric.strategy.launcher.launch(
            torch.distributed.init_process_group,
            backend="nccl" if fabric.device.type == "cuda" else "gloo",
            init_method=os.environ[RENDEZVOUS_VARIABLE],
            timeout=COLLECTIVE_TIMEOUT,
            rank=fabric.local_rank,
            world_size=self.world_size,
        )


def _divide_ranks(environment_class: type[ClusterEnvironment], world_size: int, devices_per_node: int) -> Cluster:
    require(
        devices_per_node and world_size % devices_per_node == 0,
        f"The job's {world_size} processes must be divided equally among its nodes.",
    )
    return Cluster(environment_class, devices_per_node, world_size // devices_per_node)


@contextmanager
def _report_lost_rank(distributed: DistributedContext) -> Iterator[None]:
    """Replace Gloo's traceback after another rank has exited, since that rank has printed the cause."""
    try:
        yield
    except RuntimeError as error:
        if "by peer" not in str(error):
            raise
        if not distributed.is_global_zero:
            raise SystemExit(1) from error
        raise UserError("Another process of this job has stopped. Run the command again to resume.") from error
