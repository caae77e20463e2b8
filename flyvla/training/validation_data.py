"""Reads a stage's validation split: samples for the losses, and episodes for closed-loop rollouts."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from flyvla.console import console
from flyvla.datamodules.batch import MicroBatch
from flyvla.datamodules.dataset import NavigationDataset
from flyvla.datamodules.reasoning.labels import ReasoningLabeler
from flyvla.datamodules.step_batches import Assignment, StepBatch
from flyvla.datamodules.token_limits import filter_tokenizable
from flyvla.datamodules.views import reproject_episodes
from flyvla.datamodules.vqa.dataset import VqaDataset
from flyvla.datamodules.vqa.source import Conversation, QuestionSource
from flyvla.distributed import DistributedContext
from flyvla.episode import Episode
from flyvla.errors import require
from flyvla.head import GROUNDING
from flyvla.protocols import select_protocol
from flyvla.stages.base import Stage
from flyvla.stages.validation import DEFAULT_SPLIT, RolloutValidator, ValidationConfig
from flyvla.training.training_data import TrainingData

# The frames of one episode are highly correlated, so the samples are spread over many episodes.
SAMPLES_PER_EPISODE = 4
# `QuestionSource.sample` counts per task, and the city has five.
SAMPLES_PER_VQA_PAIR = 16


@dataclass(frozen=True)
class ValidationData:
    """The fixed samples and episodes on which a stage is validated."""

    navigation: NavigationDataset
    micro_batch_loaders: Sequence[Callable[[], MicroBatch]]
    rollout_validator: RolloutValidator | None

    def count_batches(self, distributed: DistributedContext) -> int:
        """Return the number of batches, which is the same on every rank of `distributed`."""
        return math.ceil(len(self.micro_batch_loaders) / distributed.world_size)

    def load_batch(self, distributed: DistributedContext, index: int) -> StepBatch:
        """Return the micro-batch of batch `index` for the rank of `distributed`, which may have none in the last."""
        loader_index = index * distributed.world_size + distributed.rank
        loaders = self.micro_batch_loaders[loader_index : loader_index + 1]
        return StepBatch(index, [Assignment(loader_index, load_micro_batch()) for load_micro_batch in loaders])


@dataclass
class _SampledQuestions(QuestionSource):
    conversations: Sequence[Conversation]

    def read(self, split: str) -> Sequence[Conversation]:
        return self.conversations

    def get_episodes(self) -> Sequence[Episode]:
        return [conversation.subject.episode for conversation in self.conversations if conversation.subject]


def read_validation_data(data: TrainingData, stage: Stage) -> ValidationData | None:
    """Return the validation data of `stage` from `data`, or None if it is disabled or there is no `val` split."""
    if not (config := stage.validation_config):
        return None
    policy = stage.policy
    split = config.get_loss_split()
    if not (episodes := _read_episodes(data, stage, config)):
        console.print(f"Validation is skipped, and the last weights are kept: the data have no {split} episodes.")
        return None
    labeler = None
    if reasoning := policy.reasoning:
        # A teacher's rationales cover only the training split, so validation samples may have none.
        has_rationales = reasoning.thinking and data.source.has_landmarks
        labeler = ReasoningLabeler(policy.config.waypoints, reasoning.relabel, has_rationales)
    navigation = NavigationDataset.from_policy(episodes, policy, labeler, data.source)
    sample_indices = np.random.default_rng(0).permutation(len(navigation))[: config.samples]
    navigation = navigation.select_subset(sample_indices.tolist())

    size = stage.validation_batch_size
    keys = [(index, False) for index in range(len(navigation))]
    loaders: list[Callable[[], MicroBatch]] = [
        partial(navigation.build_batch, keys[start : start + size]) for start in range(0, len(keys), size)
    ]
    if data.questions and split in data.questions.splits:
        conversations = data.questions.sample(split, math.ceil(config.samples / SAMPLES_PER_VQA_PAIR), 0)
        vqa = VqaDataset(_SampledQuestions(conversations), policy.preprocessor, GROUNDING in policy.target_names)
        samples = sorted(map(vqa.sample, range(len(vqa))), key=len)
        loaders += [partial(vqa.collate, samples[start : start + size]) for start in range(0, len(samples), size)]

    rollout_validator = stage.rollout_validator or _create_rollout_validator(data, stage, config)
    require(
        rollout_validator or config.keep_best != "val/sr",
        f"held_out.keep_best=val/sr needs a world that renders without a simulator for the scenes of {split}.",
    )
    for episode in rollout_validator.episodes if rollout_validator else ():
        policy.preprocessor.tokenize_episode_instruction(episode)
    return ValidationData(navigation, loaders, rollout_validator)


def _read_episodes(data: TrainingData, stage: Stage, config: ValidationConfig) -> Sequence[Episode]:
    policy = stage.policy
    split = config.get_loss_split()
    if split == DEFAULT_SPLIT and split not in data.source.splits:
        return stage.rollout_validator.held_out_episodes if stage.rollout_validator else ()
    data.source.require_split(split)
    episodes = list(data.source.filmed(split, math.ceil(config.samples / SAMPLES_PER_EPISODE), 0))
    require(episodes or split == DEFAULT_SPLIT, f"held_out names the split {split}, which has no episodes.")
    if not episodes:
        return ()
    episodes = reproject_episodes(episodes, policy.cameras, policy.config.observation.image_size)
    return filter_tokenizable(episodes, policy.preprocessor, data.source.lenient)


def _create_rollout_validator(data: TrainingData, stage: Stage, config: ValidationConfig) -> RolloutValidator | None:
    if not config.episodes:
        return None
    source = data.source
    split = config.get_loss_split()
    episodes = source.sample(split, config.episodes, 0)
    # Training on recorded frames must not depend on a running simulator.
    worlds = {scene: source.world(scene) for scene in dict.fromkeys(episode.scene for episode in episodes)}
    local_worlds = {scene: world for scene, world in worlds.items() if world and not world.address}
    if not (episodes := [episode for episode in episodes if episode.scene in local_worlds]):
        return None
    return RolloutValidator(
        episodes=filter_tokenizable(episodes, stage.policy.preprocessor, source.lenient),
        worlds=local_worlds,
        protocol=select_protocol(data.recipe.eval.protocol, source.get_split_info(split).protocol),
        head_name=data.recipe.eval.head,
        batch_size=config.batch_size,
    )
