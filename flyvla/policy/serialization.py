"""Saving and loading a policy directory: safetensors weights, JSON config, tokenizer, recipe and model card.

Nothing is pickled.
"""

import json
import os
import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import yaml
from safetensors import SafetensorError
from safetensors.torch import load_model, save_file, save_model
from tokenizers import Tokenizer
from torch import Tensor

from flyvla.config.loader import Tree
from flyvla.config.redaction import find_redacted_keys, redact_recipe, redact_settings, redact_trunk
from flyvla.config.registry import HEAD, parse_config
from flyvla.config.stored_recipe import format_recipe, read_run_recipe
from flyvla.config.trees import build_tree, flatten_tree, format_key
from flyvla.episode import Camera
from flyvla.errors import UserError, require
from flyvla.policy.model import Policy, PolicyConfig
from flyvla.policy.model_card import render_model_card
from flyvla.runtime.preprocessor import ObservationConfig
from flyvla.storage.hub import find_policy, warn_if_unfinished
from flyvla.storage.manifest import CARD_FILE, POLICY, RECIPE_FILE, TOKENIZER_FILE
from flyvla.storage.trained_episodes import TrainedEpisodes
from flyvla.trunks.base import Trunk
from flyvla.trunks.config import TrunkConfig
from flyvla.trunks.loading import rebuild_trunk, serialize_trunk
from flyvla.waypoints import WaypointConfig

WEIGHTS_FILE = "model.safetensors"


def describe_policy(policy: Policy) -> dict[str, Any]:
    """Return the JSON-compatible description of `policy` that `create_policy` takes.

    It includes the tokenizer and no weights. Unlike a policy directory, it keeps absolute paths and secrets.
    """
    description = {**_serialize_config(policy), "tokenizer": policy.preprocessor.tokenizer.to_str()}
    # The transformers config has tuples and integer keys.
    return json.loads(json.dumps(description))


def create_policy(description: Mapping[str, Any], trust_code: bool = False) -> Policy:
    """Create a policy from the result of `describe_policy`, on the CPU and without network access.

    Its weights are uninitialized or random until `load_state_dict`. Heads from outside flyvla require `trust_code`.
    """
    tokenizer = Tokenizer.from_str(description["tokenizer"])
    return _PolicySpec.from_description(description).build_policy(description["heads"], tokenizer, trust_code)


def save_policy(
    policy: Policy,
    directory: Path,
    recipe: str,
    trained_episodes: TrainedEpisodes | None = None,
    finished: bool = True,
    keep_user_files: bool = False,
    state_dict: Mapping[str, Tensor] | None = None,
) -> None:
    """Write `policy` to `directory` atomically, with secrets and absolute paths redacted.

    Args:
        recipe: The YAML text that `flyvla eval` reads.
        trained_episodes: The record of the episodes that the policy was trained on.
        finished: False while the run still has training steps left.
        keep_user_files: Keep the files in `directory` that flyvla did not write. Otherwise they are an error.
        state_dict: Full tensors to store instead of the policy's, by state-dict key, for a policy whose parameters
            are sharded. Tied weights are stored once.
    """
    recipe = format_recipe(redact_recipe(yaml.safe_load(recipe)))
    with POLICY.write_atomically(directory, keep_user_files=keep_user_files) as temp_directory:
        try:
            if state_dict is None:
                save_model(policy, str(temp_directory / WEIGHTS_FILE))
            else:
                _save_state_dict(policy, state_dict, temp_directory / WEIGHTS_FILE)
        except SafetensorError as error:
            raise UserError(f"{directory} cannot be written, and was left unchanged: {error}") from error
        text_files = {
            TOKENIZER_FILE: policy.preprocessor.tokenizer.to_str(pretty=True),
            RECIPE_FILE: recipe,
            CARD_FILE: render_model_card(policy),
        }
        for name, text in text_files.items():
            (temp_directory / name).write_text(text, encoding="utf-8")
        if trained_episodes:
            trained_episodes.write(temp_directory)
        config = _serialize_config(policy)
        config |= {"finished": finished, "heads": redact_settings(config["heads"])}
        POLICY.write_manifest(temp_directory, redact_trunk(config))


def load_policy(path: str | Path, flow_steps: int | None = None, trust_code: bool = False) -> Policy:
    """Load the policy at `path`, a directory or a Hub id, on the CPU and in evaluation mode.

    `flow_steps` overrides the number of Euler steps of its flow heads. Heads from outside flyvla require `trust_code`.
    """
    directory = find_policy(path)
    with POLICY.open(directory) as manifest:
        head_sections = dict(manifest["heads"])
        spec = _PolicySpec.from_description(manifest)
        warn_if_unfinished(directory, manifest)
    # Heads may be user code, whose exceptions must not be reported as a corrupt manifest.
    policy = spec.build_policy(
        head_sections=_restore_redacted_settings(head_sections, directory),
        tokenizer=Tokenizer.from_file(str(directory / TOKENIZER_FILE)),
        trust_code=trust_code,
        flow_steps=flow_steps,
    )
    try:
        load_model(policy, directory / WEIGHTS_FILE, strict=True)
    except RuntimeError as error:
        cause = " ".join(str(error).split())[:300]
        raise UserError(f"{directory / WEIGHTS_FILE} does not fit {POLICY.index_file}: {cause}") from error
    return policy.eval()


@dataclass(frozen=True)
class _PolicySpec:
    """A parsed description, except for the heads. Parsing it runs no user code."""

    trunk_config: TrunkConfig
    observation: ObservationConfig
    waypoints: WaypointConfig
    trunk: Trunk
    cameras: list[Camera]
    trained_steps: int

    @staticmethod
    def from_description(description: Mapping[str, Any]) -> "_PolicySpec":
        trunk_config = parse_config(TrunkConfig, description["trunk"], "trunk")
        return _PolicySpec(
            trunk_config=trunk_config,
            observation=parse_config(ObservationConfig, description["observation"], "observation"),
            waypoints=parse_config(WaypointConfig, description["waypoints"], "waypoints"),
            trunk=rebuild_trunk(trunk_config, description["architecture"]),
            cameras=[Camera(**camera) for camera in description["cameras"]],
            trained_steps=description["trained_steps"],
        )

    def build_policy(
        self, head_sections: Tree, tokenizer: Tokenizer, trust_code: bool, flow_steps: int | None = None
    ) -> Policy:
        heads = {
            name: HEAD.parse_section(section, f"heads.{name}", trust_code) for name, section in head_sections.items()
        }
        config = PolicyConfig(
            trunk=self.trunk_config, observation=self.observation, waypoints=self.waypoints, heads=heads
        )
        if flow_steps is not None:
            config = config.with_head_setting("steps", flow_steps)
        policy = Policy(config, self.trunk, tokenizer)
        policy.cameras = self.cameras
        policy.trained_steps = self.trained_steps
        return policy


def _serialize_config(policy: Policy) -> dict[str, Any]:
    return {
        **policy.to_manifest(),
        "heads": {name: HEAD.to_dict(head) for name, head in policy.config.heads.items()},
        "trunk": asdict(policy.config.trunk),
        "architecture": serialize_trunk(policy.trunk),
    }


def _save_state_dict(policy: Policy, state_dict: Mapping[str, Tensor], path: Path) -> None:
    """Write the file that `save_model` would write if `policy` held the tensors of `state_dict`."""
    policy_tensors = policy.state_dict(keep_vars=True)
    if unexpected_keys := sorted(state_dict.keys() - policy_tensors.keys()):
        raise ValueError(f"state_dict has keys that the policy lacks: {unexpected_keys[:3]}.")
    # Gathering gives each key of a tied weight a separate copy, so ties are read from the policy.
    keys_by_tensor = defaultdict(list)
    for key, tensor in sorted(policy_tensors.items()):
        keys_by_tensor[id(tensor)].append(key)
    tensors = {}
    metadata: dict[str, str] = {}
    for stored_key, *tied_keys in keys_by_tensor.values():
        source_key = next((key for key in (stored_key, *tied_keys) if key in state_dict), None)
        if source_key is None:
            raise ValueError(f"state_dict lacks the key {stored_key!r}.")
        shape = list(state_dict[source_key].shape)
        expected_shape = list(policy_tensors[stored_key].shape)
        if shape != expected_shape:
            raise ValueError(f"state_dict[{source_key!r}] has shape {shape}, expected {expected_shape}.")
        tensors[stored_key] = state_dict[source_key].detach().contiguous()
        metadata |= dict.fromkeys(tied_keys, stored_key)
    save_file(tensors, str(path), metadata or None)


def _restore_redacted_settings(head_sections: Tree, directory: Path) -> Tree:
    """Fill each redacted setting of a user's head from an environment variable, or from the policy's run."""
    if not (redacted_paths := find_redacted_keys(head_sections)):
        return head_sections
    leaves = flatten_tree(head_sections)
    run_leaves = flatten_tree(read_run_recipe(directory))
    for path in redacted_paths:
        key_path = ("heads", *path)
        variable = re.sub(r"\W", "_", f"flyvla_{format_key(key_path)}").upper()
        leaves[path] = os.environ.get(variable, run_leaves.get(key_path))
        require(
            leaves[path] is not None,
            f"{directory} does not store {format_key(key_path)}, which was an absolute path or a secret. "
            f"Set the environment variable {variable} to its value.",
        )
    return build_tree(leaves)
