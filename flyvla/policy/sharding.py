"""Shards a policy with FSDP2: one unit for each decoder layer, and a root unit for all other parameters."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor, distribute_tensor

from flyvla.distributed import DistributedContext
from flyvla.trunks.base import Trunk


class ShardedModel:
    """Applies FSDP2 to `root`, which contains `trunk`, over all ranks of `distributed`, on devices of `device_type`.

    Whether the vision tower, the memory or a head runs depends on the micro-batch, so these stay in the root unit,
    which is gathered once per pass. A unit of their own would give the ranks different sequences of collectives.
    """

    def __init__(self, root: nn.Module, trunk: Trunk, distributed: DistributedContext, device_type: str) -> None:
        self._root = root
        self._distributed = distributed
        self._used_names: set[str] = set()
        self._tracked_names: set[str] = set()
        mesh = init_device_mesh(device_type, (distributed.world_size,))
        self._units: list[Any] = [fully_shard(layer, mesh=mesh) for layer in trunk.decoder.layers]
        _route_layers_through_fsdp(trunk)
        # FSDP2 shards along dimension 0, which a scalar lacks.
        self._scalars = {name: parameter for name, parameter in root.named_parameters() if parameter.ndim == 0}
        root_unit: Any = fully_shard(
            root, mesh=mesh, reshard_after_forward=False, ignored_params=set(self._scalars.values())
        )
        root_unit.set_reduce_scatter_unused_params(True, recurse=False)
        self._units.append(root_unit)
        for unit in self._units:
            # Gloo has no averaging reduction.
            unit.set_force_sum_reduction_for_comms(device_type == "cpu")

    @contextmanager
    def gather_weights(self) -> Iterator[None]:
        """Give every rank the full weights within the block. Every rank must enter it."""
        # Buffers that are allocated in inference mode could not be used by a later training step.
        with torch.inference_mode(False):
            for unit in self._units:
                unit.unshard()
        try:
            yield
        finally:
            for unit in self._units:
                unit.reshard()

    def track_gradients(self) -> None:
        """Record which of the root unit's parameters get a gradient. Call it within the root's forward pass."""
        if self._tracked_names:
            return
        # Only the root unit is gathered at this point, and FSDP2 reuses its full parameters in every pass.
        for name, parameter in self._root.named_parameters():
            if parameter.requires_grad and not isinstance(parameter, DTensor):
                self._tracked_names.add(name)
                parameter.register_post_accumulate_grad_hook(partial(self._mark_used, name))

    def finalize_gradients(self) -> None:
        """Make the gradients those of a single process: average the scalars', and drop those that no rank computed."""
        used_names = set().union(*self._distributed.all_gather(self._used_names))
        self._used_names = set()
        for name, parameter in self._root.named_parameters():
            if name in self._tracked_names and name not in used_names:
                parameter.grad = None
        if self._scalars:
            gradients = {name: scalar.grad for name, scalar in self._scalars.items() if scalar.grad is not None}
            for name, total in self._distributed.all_reduce_sums(gradients).items():
                self._scalars[name].grad = torch.full_like(self._scalars[name], total / self._distributed.world_size)

    def _mark_used(self, name: str, parameter: Tensor) -> None:
        self._used_names.add(name)


def gather_full_tensor(tensor: Tensor) -> Tensor:
    """Return the whole of `tensor`. If it is sharded, every rank must call this function."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def shard_like(full_tensor: Tensor, parameter: Tensor) -> Tensor:
    """Return `full_tensor`, which every rank holds, with the sharding of `parameter`."""
    if not isinstance(parameter, DTensor):
        return full_tensor
    return distribute_tensor(full_tensor, parameter.device_mesh, parameter.placements, src_data_rank=None)


def _route_layers_through_fsdp(trunk: Trunk) -> None:
    """Make `trunk` trigger FSDP2's hooks. It calls a layer's submodules, and never the layer's `forward`."""
    run_layer = trunk.run_layer
    for layer in trunk.decoder.layers:
        layer.run = partial(run_layer, layer)
        register_fsdp_forward_method(layer, "run")

    def run_sharded_layer(layer: Any, *inputs: Any) -> Any:
        # Decoding and rollouts make a different number of passes on each rank, so they run in `gather_weights`.
        return layer.run(*inputs) if torch.is_grad_enabled() else run_layer(layer, *inputs)

    trunk.run_layer = run_sharded_layer  # type: ignore[method-assign]
