"""Inference workers. A pilot replays the frames of one city trajectory, one step per round."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from flyvla.episode import Camera
from flyvla.geometry import Array
from flyvla.loading import open_pilot
from flyvla.runtime.pilot import Pilot
from flyvla.runtime.preprocessor import Preprocessor

from .timer import RoundTimer

CAMERA = Camera(np.pi / 2, 0.0, 640, 480)
# No model generates this end token, so every completion has the maximum length.
UNREACHABLE_END_IDS = [-1]

Observations = Iterator[tuple[Array, Array]]  # frames and poses


def save_trajectory(timer: RoundTimer, trajectory_path: str, frame_count: int) -> None:
    """Write `frame_count` evenly spaced frames of a long route to `trajectory_path`, with enough text for any row."""
    from flyvla.datamodules.generation.city import City, CityConfig

    city = City(CityConfig())
    episodes = city.sample("hard", 20, 0)
    longest_episode = max(episodes, key=lambda episode: len(episode.poses))
    poses = longest_episode.poses[np.linspace(0, len(longest_episode.poses) - 1, frame_count).astype(int)]
    frames = city.world(longest_episode.scene).render(poses, CAMERA).colour
    np.savez(trajectory_path, frames=frames, poses=poses, text=" ".join(episode.instruction for episode in episodes))
    timer.end_round()


def time_policy(timer: RoundTimer, policy_directory: str, realtime: bool, **inputs: Any) -> None:
    """Time the policy or bundle in `policy_directory`, with CUDA graphs if `realtime`. See `time_pilot`."""
    time_pilot(timer, open_pilot(policy_directory, realtime=realtime), **inputs)


def time_pilot(timer: RoundTimer, pilot: Pilot, **inputs: Any) -> None:
    """Run one step of `pilot` per round, and report its plan. `inputs` are the arguments of `load_trajectory`."""
    session, observations = _start_session(pilot, **inputs)
    timer.end_round(token_count=int(np.sum(session.instruction["mask"])) + 1)
    for frame, pose in observations:
        plan = pilot.step(session, frame, pose)
        timer.end_round(waypoints=plan.waypoints[:, :3].tolist(), completion=plan.reply and plan.reply.text)


def count_step_flops(timer: RoundTimer, policy_directory: str, **inputs: Any) -> None:
    """Report the FLOPs of one PyTorch step of the policy in `policy_directory`, and its action expert's size."""
    # A worker that times a bundle must not import torch, which would add to its peak memory.
    from flyvla.heads.flow import FlowHead

    from .flops import create_flop_counter

    pilot = open_pilot(policy_directory)
    experts = [head.expert for head in pilot.backend.graphs["step"].policy.heads.values() if isinstance(head, FlowHead)]
    parameter_count = sum(parameter.numel() for expert in experts for parameter in expert.parameters())
    session, observations = _start_session(pilot, **inputs)
    with create_flop_counter() as counter:
        pilot.step(session, *next(observations))
    timer.end_round(flop_count=counter.get_total_flops(), expert_parameter_count=parameter_count)


def load_trajectory(
    preprocessor: Preprocessor, trajectory_path: str, word_count: int = 0, token_count: int = 0
) -> tuple[str, Observations]:
    """Return an instruction and the observations from `trajectory_path`.

    The instruction has `word_count` words. If that is 0, it is truncated so that the sequence of `preprocessor` has
    `token_count` tokens, including the motion token.
    """
    with np.load(trajectory_path) as arrays:
        observations = zip(arrays["frames"], arrays["poses"], strict=True)
        text = str(arrays["text"])
    if word_count:
        return " ".join(text.split()[:word_count]), observations
    tokenizer = preprocessor.tokenizer
    fixed_token_count = preprocessor.navigation_length - preprocessor.config.max_instruction_tokens
    return tokenizer.decode(tokenizer.encode(text).ids[: token_count - fixed_token_count]), observations


def _start_session(pilot: Pilot, **inputs: Any) -> tuple[Any, Observations]:
    pilot.preprocessor.answer_end_ids = UNREACHABLE_END_IDS
    instruction, observations = load_trajectory(pilot.preprocessor, **inputs)
    return pilot.start(instruction), observations
