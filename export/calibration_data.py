"""The inputs that a policy runs on during export, for the parity check and for int8 calibration."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from flyvla.config.schema import load_evaluation_config
from flyvla.console import track_progress
from flyvla.datamodules.generation.city import City, CityConfig
from flyvla.datamodules.views import reproject_episodes
from flyvla.datamodules.vqa.source import Conversation
from flyvla.episode import Episode
from flyvla.errors import require
from flyvla.evaluation.vqa import predict_answers
from flyvla.geometry import compute_heading_vector
from flyvla.runtime.parity import ParityInputs
from flyvla.runtime.pilot import Pilot
from flyvla.runtime.preprocessor import Preprocessor
from flyvla.runtime.reasoning import WAYPOINT_HEAD
from flyvla.storage.manifest import RECIPE_FILE

FRAMES_PER_EPISODE = 6
QUESTIONS_PER_TASK = 2


def generate_city_inputs(preprocessor: Preprocessor) -> ParityInputs:
    """Render a route of the built-in city at the image size of `preprocessor`, so that a bundle holds no user data."""
    (episode,) = City(CityConfig(image_size=preprocessor.config.image_size)).filmed("val", 1, 0)
    target = episode.landmarks[episode.route[0]]
    episode = replace(episode, instruction=f"Fly to the {target.colour} {target.shape}.")
    return sample_episode_inputs(episode, preprocessor)


def sample_episode_inputs(episode: Episode, preprocessor: Preprocessor) -> ParityInputs:
    """Return evenly spaced frames of `episode`, resized by `preprocessor`, with their poses."""
    frames = episode.frames
    require(frames, f"Episode {episode.id} has no frames.")
    assert frames
    indices = np.linspace(0, len(frames) - 1, FRAMES_PER_EPISODE).round().astype(int).tolist()
    pixels = np.stack([preprocessor.resize_image(frames.images[index]) for index in indices])
    return ParityInputs(instruction=episode.instruction, frames=pixels, poses=frames.poses[indices])


def ensure_completed_event(inputs: ParityInputs, preprocessor: Preprocessor) -> ParityInputs:
    """Move the last pose of `inputs` forward if no event of `preprocessor` would end, because every graph must run."""
    config = preprocessor.config
    poses = inputs.poses.copy()
    max_event_distance = config.events.stride * config.events.max_length
    if config.event_slots and np.linalg.norm(poses[-1, :3] - poses[0, :3]) <= max_event_distance:
        poses[-1, :3] = poses[-2, :3] + (max_event_distance + 1) * compute_heading_vector(poses[-2, 3])
    return replace(inputs, poses=poses)


@dataclass(frozen=True)
class CalibrationData:
    """A sample of a policy's training data."""

    episodes: list[ParityInputs]
    conversations: Sequence[Conversation]

    @staticmethod
    def from_policy_directory(
        directory: Path, overrides: Sequence[str], trust_code: bool, pilot: Pilot, episode_count: int
    ) -> "CalibrationData":
        """Sample `episode_count` episodes as inputs of `pilot`, from the data of the recipe in `directory`.

        `overrides` apply to that recipe. Data sources from outside flyvla require `trust_code`.
        """
        data, questions, _ = load_evaluation_config(directory / RECIPE_FILE, overrides, trust_code)
        source = data.build()
        episodes = list(source.filmed("train", episode_count, 0))
        if pilot.cameras:
            episodes = reproject_episodes(episodes, pilot.cameras, pilot.preprocessor.config.image_size)
        inputs = [sample_episode_inputs(episode, pilot.preprocessor) for episode in episodes]
        require(inputs, "There are no training episodes to calibrate on.")
        question_source = questions.build(source) if questions and pilot.supports_vqa else None
        conversations = question_source.sample("train", QUESTIONS_PER_TASK, 0) if question_source else ()
        return CalibrationData(episodes=inputs, conversations=conversations)

    def replay(self, pilot: Pilot) -> None:
        """Run `pilot` on every episode and conversation."""
        for inputs in track_progress(self.episodes, "Calibrating"):
            inputs.replay(replace(pilot, head=WAYPOINT_HEAD))
        if self.conversations:
            predict_answers(pilot.answer_questions, self.conversations, 1)
