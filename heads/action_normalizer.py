"""Min-max normalization of waypoint increments (OpenFlyV2 section 4.1)."""

from collections.abc import Iterable
from typing import Any

import torch
from jaxtyping import Bool, Float
from torch import Tensor, nn

from flyvla.head import ActionPrefix, Chunk
from flyvla.heads.trajectory_clustering import compute_increments

# In meters or radians. A coordinate whose range is below this is constant.
FIXED_RANGE = 1e-3
# In meters or radians. It keeps the normalization from amplifying jitter.
MIN_HALF_RANGE = 0.25


class ActionNormalizer(nn.Module):
    """Converts chunks to actions and back. An action is a step on `axes` axes and a stop, each in [-1, 1]."""

    low: Float[Tensor, " axes"]
    high: Float[Tensor, " axes"]
    # These are stored apart from the limits, so that `widen` does not change the network's units.
    center: Float[Tensor, " axes"]
    half_range: Float[Tensor, " axes"]

    def __init__(self, axes: int) -> None:
        super().__init__()
        self.axes = axes
        self.register_buffer("low", -torch.ones(axes))
        self.register_buffer("high", torch.ones(axes))
        self.register_buffer("center", torch.zeros(axes))
        self.register_buffer("half_range", torch.ones(axes))
        self.register_load_state_dict_pre_hook(_migrate_state_dict)

    def fit(self, chunks: Iterable[Chunk]) -> None:
        """Set the limits and the normalization from the steps in `chunks`."""
        self.low, self.high = self._compute_limits(chunks)
        self.center, self.half_range = _compute_normalization(self.low, self.high)

    def widen(self, chunks: Iterable[Chunk]) -> Bool[Tensor, " channels"]:
        """Extend the limits to `chunks`, and return the channels that were fixed until now."""
        was_active = self.active_channels
        low, high = self._compute_limits(chunks)
        self.low = torch.minimum(self.low, low)
        self.high = torch.maximum(self.high, high)
        return self.active_channels > was_active

    @property
    def active_channels(self) -> Float[Tensor, " channels"]:
        """1 for each channel of an action, or 0 if it is constant in the data."""
        return nn.functional.pad((self.high - self.low > FIXED_RANGE).float(), (0, 1), value=1.0)

    def normalize_steps(self, steps: Float[Tensor, "batch horizon axes"]) -> Float[Tensor, "batch horizon axes"]:
        """Normalize `steps`, which may omit the last axes."""
        axes = steps.shape[-1]
        return (steps - self.center[:axes]) / self.half_range[:axes]

    def normalize(self, chunk: Chunk) -> Float[Tensor, "batch horizon channels"]:
        """Return the actions of `chunk`."""
        return torch.cat(
            [self.normalize_steps(self._compute_steps(chunk.waypoints)), 2 * chunk.stop[..., None] - 1], dim=-1
        )

    def denormalize(
        self, actions: Float[Tensor, "batch horizon channels"], committed: ActionPrefix | None = None
    ) -> Chunk:
        """Return the chunk of `actions`. The waypoints that `committed` masks are copied from it."""
        # Clamp to the range of the expert's steps, whatever the network outputs.
        steps = (actions[..., :-1] * self.half_range + self.center).clamp(self.low, self.high)
        if committed:
            steps = torch.where(committed.mask[..., None], self._compute_steps(committed.waypoints), steps)
        # A masked sum replaces cumsum, which TensorRT has miscompiled. Autocast would round a matrix product.
        prefix_mask = torch.ones(steps.shape[1], steps.shape[1], device=steps.device).tril()
        return Chunk((prefix_mask[..., None] * steps[:, None]).sum(2), ((actions[..., -1] + 1) / 2).clamp(0, 1))

    def _compute_limits(self, chunks: Iterable[Chunk]) -> tuple[Tensor, Tensor]:
        limits = [self._compute_steps(chunk.waypoints).flatten(0, 1).aminmax(dim=0) for chunk in chunks]
        low = torch.stack([limit.min for limit in limits]).amin(0)
        high = torch.stack([limit.max for limit in limits]).amax(0)
        return low.to(self.low), high.to(self.high)

    def _compute_steps(self, waypoints: Tensor) -> Tensor:
        return compute_increments(waypoints[..., : self.axes])


def _compute_normalization(low: Tensor, high: Tensor) -> tuple[Tensor, Tensor]:
    return (high + low) / 2, ((high - low) / 2).clamp(min=MIN_HALF_RANGE)


def _migrate_state_dict(_: nn.Module, state: dict[str, Tensor], prefix: str, *__: Any) -> None:
    """Derive the normalization of version 1 policies and checkpoints, which store only the limits."""
    if f"{prefix}low" in state and f"{prefix}center" not in state:
        normalization = _compute_normalization(state[f"{prefix}low"], state[f"{prefix}high"])
        state[f"{prefix}center"], state[f"{prefix}half_range"] = normalization
