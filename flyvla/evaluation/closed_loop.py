"""Closed-loop evaluation of one split: the policy, an optional baseline and the control conditions."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from flyvla.camera import find_view
from flyvla.config.evaluation import EvalConfig
from flyvla.console import console
from flyvla.episode import Camera, Episode
from flyvla.evaluation.controls import roll_out_blind, roll_out_expert
from flyvla.evaluation.latency import LatencyModel
from flyvla.evaluation.metrics import compare_successes, summarize_by_scene, summarize_completions, summarize_scores
from flyvla.evaluation.reporting.sprite_sheet import SpriteSheet, pack_sprite_sheet
from flyvla.evaluation.result_cache import EpisodeResultCache
from flyvla.evaluation.rollout import RolloutState, roll_out_pilot
from flyvla.protocols import EpisodeScore, ScoringProtocol, Trajectory
from flyvla.replies import Reply
from flyvla.runtime.pilot import Pilot
from flyvla.runtime.reasoning import LANGUAGE_HEAD
from flyvla.worlds import World


@dataclass(frozen=True)
class RolloutRecord:
    """The fields of a finished `RolloutState` that the result cache stores."""

    flight: Trajectory
    sprite_sheet: SpriteSheet | None  # None for the baseline and the controls, which the report does not animate
    completions: list[Reply]  # one per observation, if the policy reasons
    wait_times: list[int]  # before each chunk, in waypoint periods


@dataclass(frozen=True)
class ScoredRollout(RolloutRecord):
    """A rollout of the evaluated policy, with its episode, world and score."""

    sprite_sheet: SpriteSheet
    episode: Episode
    world: World
    score: EpisodeScore


@dataclass(frozen=True)
class ClosedLoopResult:
    """A split's entry in metrics.json, and the policy's rollouts in episode order."""

    metrics: dict[str, Any]
    rollouts: list[ScoredRollout]


def evaluate_closed_loop(
    pilot: Pilot,
    split: str,
    episodes: Sequence[Episode],
    worlds: Mapping[str, World],
    protocol: ScoringProtocol,
    config: EvalConfig,
    result_cache: EpisodeResultCache,
    baseline: Pilot | None = None,
) -> ClosedLoopResult:
    """Roll out `pilot` on the `episodes` of `split` in `worlds`, and score the trajectories under `protocol`.

    `baseline` and, if `config.controls` is set, the control conditions run on the same episodes.
    Rollouts that are already in `result_cache` are not repeated.
    """
    split_label = f"{split}, {pilot.head} head" if pilot.reasoning else split
    latency = LatencyModel(waypoints=config.latency, asynchronous=config.asynchronous)
    episodes_by_id = {episode.id: episode for episode in episodes}

    def compute_scores(trajectories: Sequence[Trajectory]) -> list[EpisodeScore]:
        return [protocol.score(episodes_by_id[trajectory.id], trajectory) for trajectory in trajectories]

    def run_condition(condition: str, agent_pilot: Pilot, selected_episodes: Sequence[Episode]) -> list[RolloutRecord]:
        """Roll out one `condition`: "policy", "baseline" or the name of a counterfactual instruction."""

        def compute_records(pending_episodes: list[Episode]) -> Iterator[RolloutRecord]:
            states = roll_out_pilot(
                pilot=agent_pilot,
                episodes=pending_episodes,
                worlds=worlds,
                batch_size=config.batch_size,
                seed=config.seed,
                description=f"Evaluating {split_label}: {condition}",
                counterfactual=condition if condition in selected_episodes[0].decoys else None,
                latency=latency,
                protocol=protocol,
            )
            for state in states:
                yield RolloutRecord(
                    flight=state.flight,
                    sprite_sheet=_pack_observations(state) if condition == "policy" else None,
                    completions=state.completions,
                    wait_times=state.wait_times,
                )

        return result_cache.load_or_compute(
            pilot=agent_pilot,
            episodes=selected_episodes,
            get_cache_key=lambda episode: (condition, config.seed, latency, protocol, worlds[episode.scene].identity),
            result_type=RolloutRecord,
            compute_results=compute_records,
        )

    rollouts = [
        ScoredRollout(
            **vars(record), episode=episode, world=worlds[episode.scene], score=protocol.score(episode, record.flight)
        )
        for episode, record in zip(episodes, run_condition("policy", pilot, episodes), strict=True)
    ]
    metrics = _summarize_rollouts(rollouts, protocol)
    if pilot.reasoning:
        completions = [completion for rollout in rollouts for completion in rollout.completions]
        metrics["replies"] = summarize_completions(completions)

    controls = {}
    if baseline:
        # The policy may be fine-tuned for a camera that does not cover the baseline's field of view.
        baseline_episodes = [_ensure_covering_camera(episode, baseline.cameras) for episode in episodes]
        replaced_count = sum(episode.camera != episodes_by_id[episode.id].camera for episode in baseline_episodes)
        if replaced_count:
            console.print(
                f"The baseline uses its training camera in {replaced_count:,} episodes of {split}, "
                "because their camera does not cover its field of view."
            )
        scores = compute_scores([record.flight for record in run_condition("baseline", baseline, baseline_episodes)])
        paired = compare_successes(
            before=[score.success for score in scores], after=[rollout.score.success for rollout in rollouts]
        )
        controls["baseline"] = {**summarize_scores(scores), "paired": paired, "own_camera": replaced_count}
    if config.controls:
        expert_trajectories = roll_out_expert(
            episodes=episodes,
            worlds=worlds,
            config=replace(pilot.waypoints, execute=pilot.execute),
            reasoning=pilot.reasoning if pilot.head == LANGUAGE_HEAD else None,
            protocol=protocol,
        )
        controls["expert"] = summarize_scores(compute_scores(expert_trajectories))
        controls["blind"] = summarize_scores(compute_scores(roll_out_blind(episodes, worlds, protocol)))
        for counterfactual in sorted({name for episode in episodes for name in episode.decoys}):
            matched_rollouts = [rollout for rollout in rollouts if counterfactual in rollout.episode.decoys]
            records = run_condition(counterfactual, pilot, [rollout.episode for rollout in matched_rollouts])
            controls[counterfactual] = {
                **summarize_scores(compute_scores([record.flight for record in records])),
                "policy_sr": summarize_scores([rollout.score for rollout in matched_rollouts])["sr"],
            }
    return ClosedLoopResult(metrics={**metrics, "controls": controls}, rollouts=rollouts)


def _summarize_rollouts(rollouts: Sequence[ScoredRollout], protocol: ScoringProtocol) -> dict[str, Any]:
    scored_episodes = [(rollout.episode, rollout.score) for rollout in rollouts]
    metrics = summarize_scores([rollout.score for rollout in rollouts])
    metrics["protocol"] = protocol.name
    has_geometry = all(rollout.world.checks_collisions for rollout in rollouts)
    metrics["collisions_checked"] = protocol.checks_collisions and has_geometry
    metrics["by_landmarks"] = {
        str(goal_count): summarize_scores(
            [score for episode, score in scored_episodes if len(episode.goals) == goal_count]
        )
        for goal_count in sorted({len(rollout.episode.goals) for rollout in rollouts})
    }
    metrics["by_scene"] = summarize_by_scene(scored_episodes, summarize_scores)
    # In waypoint periods. Every rollout waits for its first chunk, so that wait does not count as hovering.
    metrics["flight_time"] = _compute_mean_time(
        [len(rollout.flight.poses) - 1 + sum(rollout.wait_times) for rollout in rollouts]
    )
    metrics["hover_time"] = _compute_mean_time([sum(rollout.wait_times[1:]) for rollout in rollouts])
    return metrics


def _ensure_covering_camera(episode: Episode, training_cameras: Sequence[Camera]) -> Episode:
    """If the camera of `episode` covers none of `training_cameras`, replace it with the one nearest in pitch."""
    if not training_cameras or find_view(episode.camera, training_cameras):
        return episode
    return replace(episode, camera=min(training_cameras, key=lambda camera: abs(camera.pitch - episode.camera.pitch)))


def _compute_mean_time(times: Sequence[int]) -> float:
    return round(sum(times) / len(times), 2)


def _pack_observations(state: RolloutState) -> SpriteSheet:
    steps, images = zip(*state.views, strict=True)
    return pack_sprite_sheet(images, state.flight.poses[list(steps)])
