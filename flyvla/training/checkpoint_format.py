"""The layout of a checkpoint. Optimizer state is keyed by parameter name, so that any strategy can load it."""

import itertools
from collections.abc import Sequence
from typing import Any

CHECKPOINT_KEY = "flyvla"


def name_optimizer_state(checkpoint: dict[str, Any], group_names: Sequence[Sequence[str]]) -> None:
    """Replace the parameter indices in `checkpoint` by `group_names`, which has the names of each optimizer group."""
    names = list(itertools.chain(*group_names))
    _replace_keys(checkpoint, dict(enumerate(names)), group_names)


def index_optimizer_state(checkpoint: dict[str, Any], group_names: Sequence[Sequence[str]]) -> None:
    """Replace the parameter names in `checkpoint` by their indices in `group_names`, as `torch.optim` expects."""
    indices = {name: index for index, name in enumerate(itertools.chain(*group_names))}
    _replace_keys(checkpoint, indices, [[indices[name] for name in names] for names in group_names])


def _replace_keys(checkpoint: dict[str, Any], new_keys: dict[Any, Any], group_keys: Sequence[Sequence[Any]]) -> None:
    (optimizer_state,) = checkpoint["optimizer_states"]
    groups = zip(optimizer_state["param_groups"], group_keys, strict=True)
    checkpoint["optimizer_states"] = [
        {
            "state": {new_keys[key]: state for key, state in optimizer_state["state"].items()},
            "param_groups": [group | {"params": list(keys)} for group, keys in groups],
        }
    ]
