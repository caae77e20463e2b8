"""Converts a run's checkpoint to one that the current strategy and version can load."""

import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from flyvla.policy.serialization import describe_policy
from flyvla.stages.grpo.sampling import ReferencePolicy
from flyvla.stages.optimizer import create_initial_state
from flyvla.training.checkpoint_format import CHECKPOINT_KEY
from flyvla.training.module import PolicyModule
from flyvla.training.strategies import AtomicCheckpointIO

METADATA_FILE = "meta.pt"  # Lightning's part of a distributed checkpoint


def convert_checkpoint(source: Path, target: Path, module: PolicyModule, is_sharded: bool) -> Path:
    """Return `source` if `module` can resume from it, or else write a converted copy to the file `target`.

    A distributed checkpoint is consolidated unless the new strategy `is_sharded`. An old format is migrated.
    """
    if source.is_dir():
        if not is_sharded:
            _consolidate_checkpoint(source, target)
        return source if is_sharded else target
    checkpoint = torch.load(source, map_location="cpu", mmap=True, weights_only=True)
    if CHECKPOINT_KEY in checkpoint:
        return source
    _migrate_version_1(checkpoint, module)
    AtomicCheckpointIO().save_checkpoint(checkpoint, target)
    return target


def _consolidate_checkpoint(directory: Path, target: Path) -> None:
    # The system's temporary directory may be too small for it.
    with tempfile.TemporaryDirectory(dir=directory) as temp_directory:
        tensor_file = Path(temp_directory, "tensors.pt")
        dcp_to_torch_save(directory, tensor_file)
        tensors = torch.load(tensor_file, mmap=True, weights_only=True)
        checkpoint = torch.load(directory / METADATA_FILE, map_location="cpu", weights_only=True)
        checkpoint |= {"state_dict": tensors["state_dict"], "optimizer_states": [tensors["optimizer_0"]]}
        AtomicCheckpointIO().save_checkpoint(checkpoint, target)


def _migrate_version_1(checkpoint: dict[str, Any], module: PolicyModule) -> None:
    """Version 1 used manual optimization, grouped parameters by learning rate, and keyed their state by index."""
    fit_loop = checkpoint["loops"]["fit_loop"]
    step_progress = fit_loop["epoch_loop.manual_optimization.optim_step_progress"]
    fit_loop["epoch_loop.automatic_optimization.optim_progress"]["optimizer"]["step"] = step_progress
    _migrate_optimizer_state(checkpoint, module)

    old_state = checkpoint.pop("stage")
    checkpoint[CHECKPOINT_KEY] = {
        "policy": describe_policy(module.policy) | {"trained_steps": checkpoint.pop("trained_steps")},
        "trained_episodes": [],
        "trained_episodes_complete": True,
        "stage": {},
        "best_weights": {},
    }
    objective = module.recipe.stages[module.stage_name]
    if objective.name == "grpo":
        checksum = ReferencePolicy(module.policy).compute_checksum() if objective.config.beta else 0.0
        checkpoint[CHECKPOINT_KEY]["stage"] = {"reference_checksum": checksum}
    if objective.name == "flow_rl":
        checkpoint[CHECKPOINT_KEY] |= _migrate_flow_rl_state(old_state, module)


def _migrate_optimizer_state(checkpoint: dict[str, Any], module: PolicyModule) -> None:
    (old_optimizer,) = checkpoint["optimizer_states"]
    (scheduler,) = checkpoint["lr_schedulers"]
    config = module.stage.optimizer_config
    names = {parameter: name for name, parameter in module.get_trained_parameters().items()}
    categories = config.categorize_parameters(module.policy, names)
    had_trunk_lr = len(set(scheduler["base_lrs"])) > 1
    old_groups = defaultdict(list)
    for parameter, category in categories.items():
        old_groups[category.is_trunk and had_trunk_lr, category.weight_decay, category.muon].append(parameter)
    old_order = [parameter for group in old_groups.values() for parameter in group]
    states = {
        names[parameter]: old_optimizer["state"].get(index)
        or create_initial_state(parameter, categories[parameter].muon)
        for index, parameter in enumerate(old_order)
    }
    groups = [
        old_optimizer["param_groups"][0] | group | {"params": [names[parameter] for parameter in group["params"]]}
        for group in config.group_parameters(module.policy, names)
    ]
    checkpoint["optimizer_states"] = [{"state": states, "param_groups": groups}]
    learning_rates = [group["lr"] for group in groups]
    scheduler.update(base_lrs=learning_rates, _last_lr=learning_rates, lr_lambdas=[None] * len(groups))


def _migrate_flow_rl_state(old_state: dict[str, Any], module: PolicyModule) -> dict[str, Any]:
    """Version 1 kept three copies of the expert: `initial`, `flown` and `best`."""
    copies: dict[str, dict[str, torch.Tensor]] = defaultdict(dict)
    for key, tensor in old_state["experts"].items():
        copy_name, _, name = key.partition(".")
        copies[copy_name][name] = tensor
    experts = {
        f"{new_name}.{name}": tensor
        for old_name, new_name in {"initial": "reference", "flown": "behavior"}.items()
        for name, tensor in copies[old_name].items()
    }
    best_weights = {}
    if module.stage.validation_config:
        weights = {name: copies["best"][name.partition(".expert.")[2]] for name in module.get_trained_parameters()}
        best_weights = {"score": tuple(old_state["best"]), "weights": weights}
    return {"stage": {"experts": experts}, "best_weights": best_weights}
