"""The `machine` section of a recipe."""

from dataclasses import dataclass, field
from typing import Any

from flyvla.errors import require, require_choice, require_positive


@dataclass
class TrainerConfig:
    """How `flyvla train` configures its Trainer. These settings may change when a run is resumed."""

    accelerator: str = "auto"
    # Local processes, one per device. By default one, or with fsdp one per visible GPU. A launcher overrides it.
    devices: int | None = None
    cpu_processes: int = 1  # the default of `devices` on the CPU, limited to the core count
    strategy: str = "ddp"  # or fsdp, which shards parameters, gradients and optimizer state
    precision: str = "auto"
    workers: int | None = None  # data loader processes; by default none on the CPU and up to eight per GPU
    checkpoint_minutes: float = 10.0
    activation_checkpointing: bool = False
    # Lightning loggers and callbacks by any name. Each has its class's import path as `type`, and its arguments.
    loggers: dict[str, Any] = field(default_factory=dict)
    callbacks: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        require_choice("accelerator", self.accelerator, ["auto", "cpu", "cuda", "mps"])
        require_choice("strategy", self.strategy, ["ddp", "fsdp"])
        require_choice("precision", self.precision, ["auto", "32-true", "bf16-mixed"])
        require_positive(self, "devices", "cpu_processes", "checkpoint_minutes")
        require((self.workers or 0) >= 0, f"workers is {self.workers}, expected 0 or more.")
