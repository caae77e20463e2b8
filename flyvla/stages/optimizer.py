"""Parameter groups, the learning-rate schedule, and AdamW with optional Muon."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass
from typing import Any

import torch
from torch import Tensor, nn

from flyvla.distributed import DistributedContext
from flyvla.errors import require, require_choice, require_fraction, require_positive
from flyvla.policy.model import Policy
from flyvla.policy.sharding import gather_full_tensor, shard_like

# A matrix with a shorter side is an input or output layer, which Muon does not suit.
MIN_MUON_SIDE = 32
MUON_MOMENTUM = 0.95


@dataclass(frozen=True)
class ParameterCategory:
    """What determines a parameter's group. It does not depend on the learning rates, which may change on resuming."""

    is_trunk: bool
    weight_decay: float
    muon: bool
    is_scalar: bool  # FSDP2 cannot shard these, and a fused kernel cannot mix sharded and plain tensors


@dataclass
class OptimizerConfig:
    """A stage's `optimiser` section."""

    name: str = "adamw"  # or muon, which converges faster from scratch
    lr: float = 1e-4
    trunk_lr: float | None = None  # by default `lr`
    weight_decay: float = 0.01
    warmup: float = 0.05  # the fraction of the steps with a linear warm-up; cosine decay follows
    max_grad_norm: float = 1.0

    def __post_init__(self) -> None:
        require_choice("optimiser", self.name, ["adamw", "muon"])
        require_positive(self, "lr", "trunk_lr", "max_grad_norm")
        require_fraction(self, "warmup")
        require(self.weight_decay >= 0, f"weight_decay is {self.weight_decay}, expected 0 or more.")

    def get_peak_lr(self, is_trunk: bool) -> float:
        """Return the learning rate after warm-up: the trunk's if `is_trunk`, or else that of the other parameters."""
        return (self.trunk_lr or self.lr) if is_trunk else self.lr

    def compute_lr_factor(self, step: int, step_count: int) -> float:
        """Return the fraction of the peak learning rate at `step` of `step_count`."""
        warmup_steps = math.ceil(self.warmup * step_count)
        if step < warmup_steps:
            return (step + 1) / warmup_steps
        return (1 + math.cos(math.pi * (step - warmup_steps) / max(step_count - warmup_steps, 1))) / 2

    def categorize_parameters(
        self, policy: Policy, parameters: Iterable[nn.Parameter]
    ) -> dict[nn.Parameter, ParameterCategory]:
        """Return the category of each of `parameters`, which belong to `policy`."""
        trunk_parameters = set(policy.trunk.parameters())
        embeddings = {module.weight for module in policy.modules() if isinstance(module, nn.Embedding)}
        categories = {}
        for parameter in parameters:
            is_matrix = parameter.ndim > 1 and parameter not in embeddings
            is_hidden_layer = is_matrix and min(len(parameter), math.prod(parameter.shape[1:])) >= MIN_MUON_SIDE
            categories[parameter] = ParameterCategory(
                is_trunk=parameter in trunk_parameters,
                weight_decay=self.weight_decay * is_matrix,
                muon=is_hidden_layer and self.name == "muon",
                is_scalar=parameter.ndim == 0,
            )
        return categories

    def group_parameters(self, policy: Policy, parameters: Iterable[nn.Parameter]) -> list[dict[str, Any]]:
        """Return the optimizer's parameter groups for `parameters`, which belong to `policy`."""
        parameters_by_category = defaultdict(list)
        for parameter, category in self.categorize_parameters(policy, parameters).items():
            parameters_by_category[category].append(parameter)
        return [
            {"params": group, "lr": self.get_peak_lr(category.is_trunk), **asdict(category)}
            for category, group in parameters_by_category.items()
        ]


class MuonAdamW(torch.optim.AdamW):
    """AdamW, except that groups marked `muon` follow their orthogonalized momentum.

    `torch.optim.Muon` works in bf16, one matrix at a time, which is several times slower on most CPUs.
    """

    def __init__(self, groups: list[dict[str, Any]], distributed: DistributedContext) -> None:
        super().__init__(groups, betas=(0.9, 0.95), fused=True)
        self.distributed = distributed
        # A distributed checkpoint loads into existing state, so each parameter has state from the start.
        for group in self.param_groups:
            for parameter in group["params"]:
                self.state[parameter] = create_initial_state(parameter, group["muon"])

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Call `closure`, update each parameter that has a gradient, and return the closure's result."""
        loss = closure() if closure else None
        for group in self.param_groups:
            if group["muon"]:
                self._update_matrices(group)
        super().step()
        return loss

    @torch.no_grad()
    def _update_matrices(self, group: dict[str, Any]) -> None:
        parameters_by_shape = defaultdict(list)
        directions_by_shape = defaultdict(list)
        for parameter in group["params"]:
            if parameter.grad is not None:
                momentum = self.state[parameter]["momentum"].lerp_(parameter.grad, 1 - MUON_MOMENTUM)
                direction = gather_full_tensor(parameter.grad.lerp(momentum, MUON_MOMENTUM))
                parameters_by_shape[parameter.shape].append(parameter)
                directions_by_shape[parameter.shape].append(direction)
                # AdamW skips a parameter without a gradient.
                parameter.grad = None
        stacks = [torch.stack(directions).flatten(2) for directions in directions_by_shape.values()]
        for parameters, updates in zip(parameters_by_shape.values(), self._orthogonalize_stacks(stacks), strict=True):
            # At this scale an update is as large as AdamW's, so that one learning rate serves both.
            scale = 0.2 * math.sqrt(max(updates.shape[1:]))
            for parameter, update in zip(parameters, updates, strict=True):
                parameter.mul_(1 - group["lr"] * group["weight_decay"])
                parameter.add_(shard_like(update.view(parameter.shape), parameter), alpha=-group["lr"] * scale)

    def _orthogonalize_stacks(self, stacks: list[Tensor]) -> list[Tensor]:
        """Distribute Newton-Schulz: assign each stack, in order of decreasing cost, to the least-loaded rank."""
        if self.distributed.world_size == 1 or not stacks:
            return [orthogonalize(stack) for stack in stacks]
        sizes = [stack.numel() for stack in stacks]
        buffer = stacks[0].new_zeros(sum(sizes))
        updates = [flat.view_as(stack) for flat, stack in zip(buffer.split(sizes), stacks, strict=True)]
        costs = [stack.numel() * min(stack.shape[1:]) for stack in stacks]
        rank_loads = [0] * self.distributed.world_size
        for index in sorted(range(len(stacks)), key=costs.__getitem__, reverse=True):
            rank = rank_loads.index(min(rank_loads))
            rank_loads[rank] += costs[index]
            if rank == self.distributed.rank:
                updates[index].copy_(orthogonalize(stacks[index]))
        # Each element is nonzero on one rank only, so the sum is an all-gather of unequal parts.
        torch.distributed.all_reduce(buffer)
        return updates


def create_initial_state(parameter: Tensor, muon: bool) -> dict[str, Tensor]:
    """Return the optimizer state of `parameter` before its first update, for Muon if `muon`, or else for AdamW."""
    moments = {name: torch.zeros_like(parameter) for name in (["momentum"] if muon else ["exp_avg", "exp_avg_sq"])}
    # AdamW's `load_state_dict` expects a step count in every state.
    return {"step": torch.zeros((), device=parameter.device), **moments}


def orthogonalize(matrices: Tensor) -> Tensor:
    """Apply five Newton-Schulz iterations to a batch of `matrices`, which bring every singular value near 1."""
    is_tall = matrices.shape[1] > matrices.shape[2]
    x = matrices.mT if is_tall else matrices
    x = x / x.norm(dim=(1, 2), keepdim=True).clamp(min=1e-7)
    with torch.autocast(x.device.type, enabled=False):
        for _ in range(5):
            gram = x @ x.mT
            x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return (x.mT if is_tall else x).contiguous()
