"""Creates the policy of each stage: from scratch, from the recipe's `start`, or from the previous stage."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from flyvla.config.schema import Recipe
from flyvla.config.start_policy import find_start_policy
from flyvla.datamodules.source import Source
from flyvla.datamodules.vqa.source import Conversation
from flyvla.episode import Camera
from flyvla.errors import require
from flyvla.policy.model import Policy
from flyvla.policy.serialization import load_policy
from flyvla.replies import TAGS
from flyvla.stages.base import Stage
from flyvla.storage.manifest import POLICY
from flyvla.storage.trained_episodes import TrainedEpisodes
from flyvla.training.action_scale import resolve_action_scale
from flyvla.training.inheritance import build_policy_config
from flyvla.training.normalization import fit_statistics, widen_statistics
from flyvla.training.text_supervision import TextSupervision
from flyvla.training.training_data import TrainingData
from flyvla.trunks.loading import create_trunk, restore_template


@dataclass(frozen=True)
class RunProgress:
    """What earlier attempts of a run have left."""

    finished_stage_count: int = 0
    policy_directory: Path | None = None  # of the last finished stage
    cameras: Sequence[Camera] = ()
    trunk_description: dict[str, Any] | None = None  # holds the chat template that the run started with


@dataclass(frozen=True)
class StagePolicy:
    """A stage's policy and its origin."""

    policy: Policy
    previous: Policy | None = None  # the same object, unless the stage changes the architecture
    is_fine_tuning: bool = False  # the inherited statistics were fitted to other data
    trained_episodes: TrainedEpisodes = field(default_factory=TrainedEpisodes)  # inherited

    def initialize(self, stage: Stage) -> None:
        """Copy the previous stage's final weights, and fit the statistics that `stage` needs."""
        dataset = stage.datasets.navigation
        if self.policy is not self.previous:
            # New modules keep the statistics that are fitted here. The others get their previous ones back.
            fit_statistics(self.policy, dataset, stage.mirror)
            if self.previous:
                self.policy.inherit_weights(self.previous)
        if stage.refit and self.previous:
            fit_statistics(self.policy, dataset, stage.mirror)
        elif self.is_fine_tuning and not stage.requires_trained_policy:
            widen_statistics(self.policy, dataset, stage.mirror)


def create_stage_policies(
    data: TrainingData, stage_names: Sequence[str], progress: RunProgress
) -> dict[str, StagePolicy]:
    """Return a policy for each of `stage_names` in the recipe of `data`, continuing from `progress`.

    The policies have one trunk in common, and consecutive stages with the same architecture have one policy.
    """
    recipe = data.recipe
    previous = None
    directory = progress.policy_directory or (find_start_policy(recipe.start) if recipe.start else None)
    if directory:
        recipe = recipe.redact_trunk_name()
        # A run's recipe names the same code as its stored policy, so that code is trusted.
        is_from_run = directory == progress.policy_directory
        previous = load_policy(directory, trust_code=True) if is_from_run else _load_start_policy(recipe, directory)
    trained_episodes = TrainedEpisodes.read(directory) if directory else TrainedEpisodes()
    # An RL stage cannot train a policy for actions of another size.
    keeps_scale = progress.policy_directory or recipe.stages[stage_names[0]].factory.requires_trained_policy
    inherited_waypoints = previous.config.waypoints if previous and keeps_scale else None
    recipe = resolve_action_scale(recipe, data.source, inherited_waypoints)
    cameras = list(progress.cameras or (previous.cameras if previous else ()))

    stage_policies = {}
    for name in stage_names:
        if previous:
            policy = _derive_policy(recipe, name, previous)
        else:
            require(
                not recipe.stages[name].factory.requires_trained_policy,
                f"stages.{name} needs a trained policy. Set `start` to one, or run an sft stage first.",
            )
            policy = create_untrained_policy(
                recipe=recipe,
                source=data.source,
                conversations=data.conversations,
                stage_name=name,
                text_supervision=data.text_supervision,
                trunk_description=progress.trunk_description,
            )
        policy.cameras = cameras
        stage_policies[name] = StagePolicy(
            policy=policy, previous=previous, is_fine_tuning=recipe.start is not None, trained_episodes=trained_episodes
        )
        previous = policy
    return stage_policies


def create_untrained_policy(
    recipe: Recipe,
    source: Source,
    conversations: Sequence[Conversation] = (),
    stage_name: str | None = None,
    text_supervision: TextSupervision | None = None,
    trunk_description: dict[str, Any] | None = None,
) -> Policy:
    """Return a new policy for `stage_name` of `recipe`, by default the first, without generating any data.

    A trunk without a pretrained tokenizer learns one from the instructions of `source`, from `conversations` and
    from `text_supervision`. `trunk_description` restores the chat template of an interrupted run.
    """
    text_supervision = text_supervision or TextSupervision(recipe, source)
    instructions = [*source.get_instructions(), *text_supervision.instructions.values()]
    vqa_texts = (text for conversation in conversations for turn in conversation.turns for text in turn)
    torch.manual_seed(recipe.seed)
    texts = itertools.chain(instructions, vqa_texts, text_supervision.get_completion_texts())
    special_tokens = TAGS if recipe.reasoning else ()
    trunk, tokenizer = create_trunk(recipe.trunk, recipe.observation.image_size, texts, special_tokens)
    if trunk_description:
        restore_template(trunk, trunk_description)
    policy = Policy(build_policy_config(recipe, stage_name or next(iter(recipe.stages))), trunk, tokenizer)
    for instruction in () if source.lenient else instructions:
        policy.preprocessor.tokenize_instruction(instruction)
    return policy


def get_stage_seed(recipe: Recipe, stage_name: str) -> int:
    """Return the seed of `stage_name`, which differs between the stages of `recipe`."""
    return recipe.seed + list(recipe.stages).index(stage_name)


def _derive_policy(recipe: Recipe, stage_name: str, previous: Policy) -> Policy:
    config = build_policy_config(recipe, stage_name, previous.config)
    if config == previous.config:
        return previous
    torch.manual_seed(get_stage_seed(recipe, stage_name))
    policy = Policy(config, previous.trunk, previous.preprocessor.tokenizer)
    # The weights are copied again when the stage starts. This call reports a changed shape before any training.
    policy.inherit_weights(previous)
    new_keys = sorted(policy.state_dict().keys() - previous.state_dict().keys())
    require(
        not (recipe.stages[stage_name].factory.requires_trained_policy and new_keys),
        f"stages.{stage_name} cannot train new modules, and the policy before it has no {''.join(new_keys[:1])}. "
        "Put an sft stage before it.",
    )
    return policy


def _load_start_policy(recipe: Recipe, directory: Path) -> Policy:
    # Only the code that the recipe itself names is trusted.
    trusted_types = {head.name for head in recipe.heads.values()}
    with POLICY.open(directory) as manifest:
        untrusted_types = {head["type"] for head in manifest["heads"].values() if ":" in head["type"]} - trusted_types
    require(
        not untrusted_types,
        f"start: {directory} imports {', '.join(sorted(untrusted_types))}, which this recipe does not name.",
    )
    policy = load_policy(directory, trust_code=True)
    for key, trained_value, recipe_value in (
        ("trunk", policy.config.trunk, recipe.trunk),
        ("observation.image_size", policy.config.observation.image_size, recipe.observation.image_size),
        ("waypoints.spacing", policy.config.waypoints.spacing, recipe.waypoints.spacing),
    ):
        require(
            trained_value == recipe_value,
            f"start: {directory} was trained with {key} = {trained_value}. The recipe must have the same value.",
        )
    return policy
