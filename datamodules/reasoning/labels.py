"""The action and rationale that a dual head is trained to generate for each frame."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from flyvla.actions import ACTIONS, label_first_actions
from flyvla.datamodules.reasoning.ground_truth import build_ground_truth_rationale
from flyvla.episode import Episode
from flyvla.errors import require
from flyvla.geometry import Array
from flyvla.waypoints import WaypointConfig, expert_plans


@dataclass(frozen=True)
class ReasoningLabel:
    """The target completion of one frame."""

    action: str
    rationale: str | None = None

    def __repr__(self) -> str:
        # The data fingerprint in run.json hashes this string. If it changes, existing runs cannot be resumed.
        return f"Label(action={self.action!r}, rationale={self.rationale!r})"


Rationales = Mapping[tuple[str, int], ReasoningLabel]  # by episode id and frame index


def compute_expert_actions(
    episode: Episode, steps: Array, poses: Array, waypoints: WaypointConfig, relabel: int
) -> Array:
    """Return the expert's action at each of `poses`, as an index into `ACTIONS`.

    The poses lie at or near these `steps` of the path of `episode`. `waypoints` sets the spacing and the action scale.
    A maneuver within the next `relabel` waypoints replaces a "straight" label.
    """
    plans = expert_plans(episode, steps, poses, replace(waypoints, horizon=relabel + 1, execute=1))
    return label_first_actions(plans, relabel, waypoints.action_scale)


@dataclass(frozen=True)
class ReasoningLabeler:
    """Labels frames with the expert's action and, if `thinking` is true, with a rationale."""

    waypoints: WaypointConfig
    relabel: int
    thinking: bool = False
    rationales: Rationales | None = None  # None builds them from the ground truth

    def label_episode(self, episode: Episode) -> list[ReasoningLabel | None]:
        """Return a label for each frame of `episode`, or None for a frame that is missing from `rationales`."""
        frames = episode.frames
        assert frames
        action_indices = compute_expert_actions(
            episode, steps=frames.steps, poses=frames.poses, waypoints=self.waypoints, relabel=self.relabel
        )
        actions = [ACTIONS[index] for index in action_indices]
        if not self.thinking:
            return [ReasoningLabel(action) for action in actions]
        if self.rationales is None:
            return [
                ReasoningLabel(action, rationale=build_ground_truth_rationale(episode, step, pose, action))
                for step, pose, action in zip(frames.steps, frames.poses, actions, strict=True)
            ]
        labels = [self.rationales.get((episode.id, frame_index)) for frame_index in range(len(frames))]
        for frame_index, (label, action) in enumerate(zip(labels, actions, strict=True)):
            if label:
                require(
                    label.action == action,
                    f'The rationale of episode {episode.id}, frame {frame_index}, is for "{label.action}", expected '
                    f'the expert action "{action}". Annotate with the same data, waypoints and relabel as the recipe.',
                )
        return labels
