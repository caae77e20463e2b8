"""The navigation dataset: one sample per frame of each episode, with the inputs that a pilot would have there."""

import copy
import hashlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from PIL.Image import Image
from torch.nn.utils.rnn import pad_sequence

from flyvla.actions import ActionHistory
from flyvla.datamodules.batch import MicroBatch, to_float_tensor
from flyvla.datamodules.history import History
from flyvla.datamodules.mirroring import GENERATED_WORDS, MIRRORED_ACTIONS, POSE_SIGNS, STATE_SIGNS, Mirroring
from flyvla.datamodules.reasoning.labels import ReasoningLabel, ReasoningLabeler
from flyvla.datamodules.source import Source
from flyvla.datamodules.targets import find_target_builder
from flyvla.datamodules.token_limits import filter_tokenizable
from flyvla.episode import Episode, Frames
from flyvla.errors import UserError, require
from flyvla.geometry import Array
from flyvla.head import IGNORE_INDEX, Chunk, Targets
from flyvla.policy.model import Policy
from flyvla.policy.observation import EventBatch, Observation, SharedPrefixes, convert_prompt_to_tensors
from flyvla.replies import format_completion
from flyvla.runtime.events import ACTION_SIZE, Event, EventLog
from flyvla.runtime.preprocessor import Preprocessor
from flyvla.storage.cache import compute_hash
from flyvla.waypoints import Plan, WaypointConfig, compute_waypoint_progress, expert_plans, slice_episode

# The targets of a frame take longer to compute than a small image takes to decode, and need about 3 kB.
MAX_CACHED_TARGETS = 50_000
# A 1080p image takes up to 80 ms to decode. Images are cached if all of them fit in this at the policy's size.
MAX_IMAGE_CACHE_BYTES = 512 << 20

SampleKey = tuple[int, bool]  # the index of a sample, and whether it is mirrored
EpisodeKey = tuple[int, bool]  # the index of an episode, and whether it is mirrored
ImageKey = tuple[EpisodeKey, int]  # an episode, and the index of a frame in it


@dataclass(frozen=True)
class EventMemorySnapshot:
    """The contents of the event log at one frame."""

    events: tuple[Event[int], ...]
    ages: Array


@dataclass(frozen=True)
class NavigationSample:
    """The inputs and targets of one frame, before its images are decoded."""

    index: int
    episode_key: EpisodeKey
    instruction_ids: list[int]
    frames: list[int]  # the indices of the frames in the prompt; the last is the current frame
    memory_snapshot: EventMemorySnapshot | None
    state: Array
    waypoints: Array
    stop: Array
    extra_targets: dict[str, Any]  # by target name
    past_actions: list[int]
    completion_ids: list[int]

    @property
    def image_keys(self) -> list[ImageKey]:
        """The images that it needs: those in the prompt, and the anchors of its events."""
        events = self.memory_snapshot.events if self.memory_snapshot else ()
        anchors = [anchor for event in events for anchor in event.anchors]
        return [(self.episode_key, frame_index) for frame_index in (*self.frames, *anchors)]


@dataclass(frozen=True)
class FrameReference:
    """The episode, the frame index and the reasoning label of a sample."""

    episode: Episode
    frame: int
    label: ReasoningLabel | None

    def load_image(self) -> Image:
        """Decode the frame's image."""
        return self.episode.load_image(self.frame)


class NavigationDataset:
    """The frames of `episodes`, with inputs from `preprocessor` and expert chunks as `waypoints` configures them.

    `target_names` are the additional targets to build, for which `source` supplies the worlds. `labeler` adds
    completions. Every episode is validated in the constructor, so that training does not fail on one hours later.
    """

    def __init__(
        self,
        episodes: Sequence[Episode],
        preprocessor: Preprocessor,
        waypoints: WaypointConfig,
        *,
        labeler: ReasoningLabeler | None = None,
        target_names: Sequence[str] = (),
        source: Source | None = None,
    ) -> None:
        require(episodes, "There are no episodes to train on. Check data.scenes and data.exclude.")
        self.episodes = episodes
        self.mirroring = Mirroring()
        self._preprocessor = preprocessor
        self._waypoints = waypoints
        self._frames = [_require_frames(episode) for episode in episodes]
        self._target_builders = {
            name: find_target_builder(name)(episodes, preprocessor, source) for name in target_names
        }
        filter_tokenizable(episodes, preprocessor, lenient=False)
        self._labels = [labeler.label_episode(episode) for episode in episodes] if labeler else None
        self._sample_locations = self._compute_sample_locations()

        frame_count = sum(map(len, self._frames))
        self._caches_plans = frame_count <= MAX_CACHED_TARGETS
        self._caches_images = frame_count * 3 * math.prod(preprocessor.config.image_size) <= MAX_IMAGE_CACHE_BYTES
        self._instruction_ids: dict[EpisodeKey, list[int]] = {}
        # Caches by episode index.
        self._histories: dict[int, History] = {}
        self._waypoint_progress: dict[int, Array] = {}
        self._memory_snapshots: dict[int, list[EventMemorySnapshot]] = {}
        self._past_actions: dict[int, list[list[int]]] = {}
        self._plans: dict[int, Plan] = {}
        # Caches by episode index and frame index. They hold unmirrored values.
        self._targets: dict[tuple[int, int], tuple[Plan, dict[str, Any]]] = {}
        self._images: dict[tuple[int, int], Array] = {}

    @staticmethod
    def from_policy(
        episodes: Sequence[Episode],
        policy: Policy,
        labeler: ReasoningLabeler | None = None,
        source: Source | None = None,
    ) -> "NavigationDataset":
        """Return the dataset of `episodes` with every target that the heads of `policy` request.

        `labeler` adds completions. `source` supplies the worlds that render targets such as depth.
        """
        return NavigationDataset(
            episodes,
            policy.preprocessor,
            policy.config.waypoints,
            labeler=labeler,
            target_names=policy.target_names,
            source=source,
        )

    def __len__(self) -> int:
        return len(self._sample_locations)

    @property
    def mirrorable_mask(self) -> bytes:
        """One byte per episode, which is 1 if the episode can be mirrored."""
        return bytes(self.mirroring.get_word_swap(episode) is not None for episode in self.episodes)

    @cached_property
    def fingerprint(self) -> str:
        """A hash that changes with any instruction, path, frame pose, weight or label."""
        instructions = "\0".join(episode.instruction for episode in self.episodes).encode()
        hasher = hashlib.sha256(compute_hash(instructions, self._sample_locations.tobytes(), self._labels).encode())
        for episode, frames in zip(self.episodes, self._frames, strict=True):
            for array in (episode.poses, episode.arrivals, frames.steps, frames.poses):
                hasher.update(array.tobytes())
        return hasher.hexdigest()

    def select_subset(self, indices: Sequence[int]) -> "NavigationDataset":
        """Return a dataset of the samples at `indices`, which shares this dataset's caches."""
        subset = copy.copy(self)
        subset._sample_locations = self._sample_locations[list(indices)]
        return subset

    def without_extra_targets(self) -> "NavigationDataset":
        """Return a dataset of the same samples that builds none of the heads' `target_names`."""
        dataset = copy.copy(self)
        dataset._target_builders = {}
        dataset._targets = {}
        return dataset

    def get_frame_reference(self, index: int) -> FrameReference:
        """Return the episode, the frame and the label of sample `index`."""
        episode_index, frame_index = self._sample_locations[index].tolist()
        label = self._labels[episode_index][frame_index] if self._labels else None
        return FrameReference(episode=self.episodes[episode_index], frame=frame_index, label=label)

    def prepare_mirroring(self, mirroring: Mirroring) -> int:
        """Set `mirroring`, validate the mirrored instructions, and return how many episodes cannot be mirrored."""
        self.mirroring = mirroring
        mirrored_episodes = [
            replace(episode, instruction=word_swap.apply(episode.instruction))
            for episode in self.episodes
            if (word_swap := mirroring.get_word_swap(episode))
        ]
        filter_tokenizable(mirrored_episodes, self._preprocessor, lenient=False)
        return len(self.episodes) - len(mirrored_episodes)

    def iter_chunks(self, mirror: bool) -> Iterator[Chunk]:
        """Yield the expert's chunks of each episode, and with `mirror` their mirror images. No image is decoded."""
        for episode, frames in zip(self.episodes, self._frames, strict=True):
            plans = expert_plans(episode, frames.steps, frames.poses, self._waypoints)
            for signs in (1, POSE_SIGNS) if mirror and self.mirroring.get_word_swap(episode) else (1,):
                yield Chunk(to_float_tensor(plans.waypoints * signs), to_float_tensor(plans.stop))

    def sample(self, index: int, mirrored: bool = False) -> NavigationSample:
        """Return sample `index`. With `mirrored`, return its mirror image if its episode can be mirrored."""
        episode_index, frame_index = self._sample_locations[index].tolist()
        mirrored = mirrored and self.mirroring.get_word_swap(self.episodes[episode_index]) is not None
        config = self._preprocessor.config
        if episode_index not in self._histories:
            self._histories[episode_index] = History.replay(self._frames[episode_index].poses, config)
        history = self._histories[episode_index]
        snapshot = self._get_memory_snapshot(episode_index, frame_index, mirrored) if config.event_slots else None
        past_actions = self._get_past_actions(episode_index)[frame_index] if config.past_actions else []
        plan, extra_targets = self._get_targets(episode_index, frame_index)
        if mirrored:
            past_actions = [MIRRORED_ACTIONS[action] for action in past_actions]
            extra_targets = {name: self._target_builders[name].mirror(value) for name, value in extra_targets.items()}
        instruction_ids, completion_ids = self._tokenize_sample(index, mirrored)
        return NavigationSample(
            index=index,
            episode_key=(episode_index, mirrored),
            instruction_ids=instruction_ids,
            frames=history.frame_indices[frame_index].tolist(),
            memory_snapshot=snapshot,
            state=history.states[frame_index] * (STATE_SIGNS if mirrored else 1),
            waypoints=plan.waypoints[0] * (POSE_SIGNS if mirrored else 1),
            stop=plan.stop[0],
            extra_targets=extra_targets,
            past_actions=past_actions,
            completion_ids=completion_ids,
        )

    def count_tokens(self, index: int, mirrored: bool = False) -> int:
        """Return the number of instruction and completion tokens of sample `index`, or of its `mirrored` version."""
        return sum(map(len, self._tokenize_sample(index, mirrored)))

    def build_batch(self, keys: Iterable[SampleKey]) -> MicroBatch[Targets]:
        """Build and collate the samples that `keys` identify."""
        return self.collate([self.sample(index, mirrored) for index, mirrored in keys])

    def collate(self, samples: Sequence[NavigationSample]) -> MicroBatch[Targets]:
        """Stack `samples` into tensors. An image that several samples share is decoded and encoded once."""
        current_keys = [(sample.episode_key, sample.frames[-1]) for sample in samples]
        past_keys = {key for sample in samples for key in sample.image_keys}.difference(current_keys)
        image_keys = [*current_keys, *sorted(past_keys)]
        image_indices = {key: index for index, key in enumerate(image_keys)}
        prompt = self._preprocessor.build_prompt([sample.instruction_ids for sample in samples])
        instruction_prefixes, history_prefixes = self._find_shared_prefixes(samples)
        observation = Observation(
            prompt=convert_prompt_to_tensors(prompt),
            images=torch.from_numpy(np.stack([self._load_pixels(key) for key in image_keys])),
            frames=torch.tensor(
                [[image_indices[sample.episode_key, frame] for frame in sample.frames] for sample in samples]
            ),
            state=to_float_tensor([sample.state for sample in samples]),
            events=self._collate_events(samples, image_indices),
            past_actions=torch.tensor([sample.past_actions for sample in samples]) if samples[0].past_actions else None,
            instruction_prefixes=instruction_prefixes,
            history_prefixes=history_prefixes,
        )
        return MicroBatch(
            observation=observation,
            targets=self._collate_targets(samples),
            indices=[sample.index for sample in samples],
            image_keys=image_keys,
        )

    def _compute_sample_locations(self) -> Array:
        """Return [samples, 2]: the episode index and the frame index of each sample."""
        frame_counts = np.array(list(map(len, self._frames)))
        episode_indices = np.repeat(np.arange(len(self.episodes)), frame_counts)
        episode_starts = frame_counts.cumsum() - frame_counts
        frame_indices = np.arange(len(episode_indices)) - episode_starts[episode_indices]
        locations = np.column_stack([episode_indices, frame_indices])
        if self._labels:
            # With a labeler, frames without a label are skipped.
            locations = locations[[bool(label) for labels in self._labels for label in labels]]
        # An episode weight of 1.5 repeats every other frame.
        cumulative_counts = np.array([episode.weight for episode in self.episodes])[locations[:, 0]].cumsum().round()
        return np.repeat(locations, np.diff(cumulative_counts, prepend=0).astype(int), axis=0)

    def _collate_targets(self, samples: Sequence[NavigationSample]) -> Targets:
        chunk = Chunk(
            waypoints=to_float_tensor([sample.waypoints for sample in samples]),
            stop=to_float_tensor([sample.stop for sample in samples]),
        )
        extra = {
            name: builder.collate([sample.extra_targets[name] for sample in samples])
            for name, builder in self._target_builders.items()
        }
        completions = [torch.tensor(sample.completion_ids) for sample in samples if sample.completion_ids]
        padded = pad_sequence(completions, batch_first=True, padding_value=IGNORE_INDEX) if completions else None
        return Targets(chunk=chunk, extra=extra, completion_ids=padded)

    def _find_shared_prefixes(
        self, samples: Sequence[NavigationSample]
    ) -> tuple[SharedPrefixes | None, SharedPrefixes | None]:
        """Return the shared instruction prefixes and history prefixes of `samples`.

        Consecutive frames share their instruction and often their past frames, but not their events, whose ages differ.
        """
        preprocessor = self._preprocessor
        if preprocessor.config.order != "instruction_first":
            return None, None
        instruction_prefixes = SharedPrefixes.from_keys(
            keys=[tuple(sample.instruction_ids) for sample in samples],
            suffix_length=preprocessor.navigation_length - preprocessor.cached_length,
        )
        if not preprocessor.config.past_frames:
            return instruction_prefixes, None
        history_keys = [(sample.episode_key, *sample.past_actions, *sample.frames[:-1]) for sample in samples]
        return instruction_prefixes, SharedPrefixes.from_keys(history_keys, preprocessor.current_frame_length)

    def _get_targets(self, episode_index: int, frame_index: int) -> tuple[Plan, dict[str, Any]]:
        """Return the expert's plan and the extra targets of a frame, unmirrored."""
        plan, cached = self._targets.get((episode_index, frame_index), (None, {}))
        episode = self.episodes[episode_index]
        extra_targets = {
            name: cached[name] if name in cached else builder.build(episode, frame_index)
            for name, builder in self._target_builders.items()
        }
        if plan is None:
            plan = self._compute_plan(episode_index, frame_index)
            if len(self._targets) < MAX_CACHED_TARGETS:
                cached = {
                    name: value for name, value in extra_targets.items() if self._target_builders[name].is_cacheable
                }
                self._targets[episode_index, frame_index] = (plan, cached)
        return plan, extra_targets

    def _compute_plan(self, episode_index: int, frame_index: int) -> Plan:
        """Return the expert's plan. Those of a whole episode cost little more, so a small dataset caches them all."""
        episode = self.episodes[episode_index]
        frames = self._frames[episode_index]
        if self._caches_plans:
            if episode_index not in self._plans:
                self._plans[episode_index] = expert_plans(episode, frames.steps, frames.poses, self._waypoints)
            plans = self._plans[episode_index]
            return Plan(plans.waypoints[[frame_index]], plans.stop[[frame_index]])
        if episode_index not in self._waypoint_progress:
            self._waypoint_progress[episode_index] = compute_waypoint_progress(episode.poses, self._waypoints)
        progress = self._waypoint_progress[episode_index]
        segment, step = slice_episode(episode, frames.steps[frame_index], progress, self._waypoints.horizon)
        return expert_plans(segment, np.array([step]), frames.poses[[frame_index]], self._waypoints)

    def _tokenize_sample(self, index: int, mirrored: bool) -> tuple[list[int], list[int]]:
        """Return the token ids of the instruction and of the completion."""
        episode_index, frame_index = self._sample_locations[index].tolist()
        episode = self.episodes[episode_index]
        word_swap = self.mirroring.get_word_swap(episode) if mirrored else None
        if (episode_index, mirrored) not in self._instruction_ids:
            instruction = word_swap.apply(episode.instruction) if word_swap else episode.instruction
            self._instruction_ids[episode_index, mirrored] = self._preprocessor.tokenize_instruction(instruction)
        instruction_ids = self._instruction_ids[episode_index, mirrored]
        label = self._labels[episode_index][frame_index] if self._labels else None
        if not label:
            return instruction_ids, []
        if word_swap:
            rationale = label.rationale and word_swap.apply(label.rationale)
            label = ReasoningLabel(action=GENERATED_WORDS.apply(label.action), rationale=rationale)
        return instruction_ids, self._preprocessor.tokenize_completion(format_completion(label.rationale, label.action))

    def _load_pixels(self, key: ImageKey) -> Array:
        (episode_index, mirrored), frame_index = key
        if (pixels := self._images.get((episode_index, frame_index))) is None:
            pixels = self._preprocessor.resize_image(self.episodes[episode_index].load_image(frame_index))
            if self._caches_images:
                self._images[episode_index, frame_index] = pixels
        return pixels[:, ::-1] if mirrored else pixels

    def _get_past_actions(self, episode_index: int) -> list[list[int]]:
        """Return the past actions at each frame. They are measured on the expert's path, and never relabeled."""
        if episode_index not in self._past_actions:
            config = self._preprocessor.config
            poses = self.episodes[episode_index].poses
            history = ActionHistory(config.past_actions, config.action_spacing, poses[0], self._waypoints.action_scale)
            actions_by_step = []
            for pose in poses:
                history.observe(pose)
                actions_by_step.append(list(history.actions))
            self._past_actions[episode_index] = [actions_by_step[step] for step in self._frames[episode_index].steps]
        return self._past_actions[episode_index]

    def _get_memory_snapshot(self, episode_index: int, frame_index: int, mirrored: bool) -> EventMemorySnapshot:
        if episode_index not in self._memory_snapshots:
            # Use poses on the path: the perturbation of a frame's pose would be segmented as a maneuver.
            poses = self.episodes[episode_index].poses[self._frames[episode_index].steps]
            event_log = EventLog(self._preprocessor.config.events, poses[0], 0)
            snapshots = []
            for index, pose in enumerate(poses):
                event_log.observe(pose, index)
                snapshots.append(EventMemorySnapshot(tuple(event_log.events), event_log.ages))
            self._memory_snapshots[episode_index] = snapshots
        snapshot = self._memory_snapshots[episode_index][frame_index]
        if not mirrored:
            return snapshot
        events = tuple(replace(event, actions=event.actions * POSE_SIGNS) for event in snapshot.events)
        return replace(snapshot, events=events)

    def _collate_events(
        self, samples: Sequence[NavigationSample], image_indices: Mapping[ImageKey, int]
    ) -> EventBatch | None:
        if not (snapshots := [sample.memory_snapshot for sample in samples if sample.memory_snapshot]):
            return None
        events = [event for snapshot in snapshots for event in snapshot.events]
        anchors = [
            image_indices[sample.episode_key, anchor]
            for sample, snapshot in zip(samples, snapshots, strict=True)
            for event in snapshot.events
            for anchor in event.anchors
        ]
        # The shapes are explicit because a batch may have no events.
        max_length = self._preprocessor.config.events.max_length
        return EventBatch(
            actions=to_float_tensor([event.actions for event in events]).view(-1, max_length, ACTION_SIZE),
            lengths=torch.tensor([event.length for event in events], dtype=torch.long),
            anchors=torch.tensor(anchors, dtype=torch.long).view(-1, 2),
            ages=torch.from_numpy(np.stack([snapshot.ages for snapshot in snapshots])),
        )


def _require_frames(episode: Episode) -> Frames:
    if not episode.frames:
        raise UserError(f"Episode {episode.id} has no frames to train on. Add its images, or exclude it.")
    return episode.frames
