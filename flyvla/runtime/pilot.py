"""The pilot: stateful inference from observations to waypoints, on any backend."""

import copy
from collections import deque
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any, TypeVar

import numpy as np
from numpy.typing import ArrayLike
from PIL.Image import Image, fromarray

from flyvla.actions import ACTIONS, ActionHistory
from flyvla.camera import fit_image
from flyvla.episode import Camera
from flyvla.errors import require, require_choice
from flyvla.geometry import Array, add_headings, to_body
from flyvla.replies import parse_completion
from flyvla.runtime.backend import Backend, NamedTensors, select_head_outputs
from flyvla.runtime.decoding import decode_greedily
from flyvla.runtime.events import Event, EventLog
from flyvla.runtime.history import ObservationHistory, limit_execute
from flyvla.runtime.preprocessor import Preprocessor, TokenizedDialogue
from flyvla.runtime.reasoning import LANGUAGE_HEAD, REASONING_HEADS, WAYPOINT_HEAD, ReasoningSpec
from flyvla.storage.images import require_rgb_array
from flyvla.vqa import Question
from flyvla.waypoints import MotionPrototype, Plan, WaypointConfig

T = TypeVar("T")


@dataclass
class Mission:
    """The state of one instruction in progress. `Pilot.start` creates it, and `Pilot.step` updates it."""

    instruction: NamedTensors  # the prompt and its KV cache, computed once
    noise: np.random.Generator
    history: ObservationHistory[Any] | None = None
    event_log: EventLog[Any] | None = None
    actions: ActionHistory | None = None
    event_embeddings: dict[Event[Any], Any] = field(default_factory=dict)  # computed once per event in `event_log`

    def fork(self, seed: int | Sequence[int]) -> "Mission":
        """Return an independent mission with the same history, whose noise is drawn from `seed`."""
        return Mission(
            instruction=self.instruction,
            noise=np.random.default_rng(seed),
            history=_copy_containers(self.history),
            event_log=_copy_containers(self.event_log),
            actions=_copy_containers(self.actions),
            event_embeddings=dict(self.event_embeddings),
        )


@dataclass(frozen=True)
class Pilot:
    """Runs a policy's graphs on a backend. All mutable state is in the missions."""

    backend: Backend
    preprocessor: Preprocessor
    waypoints: WaypointConfig
    noise_shape: tuple[int, ...]
    max_committed: int = 0
    prototypes: Sequence[MotionPrototype] = ()
    supports_vqa: bool = False
    reasoning: ReasoningSpec | None = None  # set if the head generates a completion before its waypoints
    cameras: Sequence[Camera] = ()  # the cameras that the policy was trained with
    head: str = WAYPOINT_HEAD  # with `reasoning`, the one of `heads` that produces the plan
    fingerprint: str | None = None  # identifies the directory and the options that it was opened with
    output_names: tuple[str, ...] = ()  # the keys of `Plan.outputs`

    @property
    def heads(self) -> tuple[str, ...]:
        """The values that `flown_by` accepts."""
        return REASONING_HEADS if self.reasoning else ()

    def flown_by(self, head: str) -> "Pilot":
        """Return a copy whose plans come from `head`, "waypoint" or "language". It requires a reasoning head."""
        require(self.reasoning, f'Cannot select the head "{head}": the policy has no reasoning head, such as dual.')
        require_choice("action head", head, self.heads)
        return replace(self, head=head)

    @property
    def execute(self) -> int:
        """The number of waypoints to execute before the next decision. A discrete action is one waypoint."""
        return 1 if self.head == LANGUAGE_HEAD else limit_execute(self.waypoints, self.preprocessor.config)

    def preprocess(self, image: Image | Array, camera: Camera | None = None) -> Array:
        """Return the model input for `image`: reprojected from `camera`, or cropped if there is none."""
        if isinstance(image, np.ndarray):
            require_rgb_array(image)
            image = fromarray(image)
        return np.array(fit_image(image, camera, self.cameras, self.preprocessor.config.image_size))

    def ask(self, image: Image | Array, question: str) -> str:
        """Answer `question` about `image`. It requires a language head."""
        return self.answer_questions([Question(image, question)])[0]

    def answer_questions(self, questions: Sequence[Question]) -> list[str]:
        """Answer `questions` as one batch, with greedy decoding."""
        require(self.supports_vqa, "This policy cannot answer questions: it has no language head.")
        preprocessor = self.preprocessor
        dialogues = [preprocessor.tokenize_dialogue(question.history, question.text) for question in questions]
        # The graph prefills the first question at a static length. Later turns are fed token by token.
        prompts = (
            preprocessor.build_question_prompt(
                [TokenizedDialogue(question=dialogue.question, tail=[], answer_mask=[])], preprocessor.question_length
            )
            for dialogue in dialogues
        )
        # Questions and boxes refer to the full image, so it is not cropped.
        frames = self._encode_frames([preprocessor.resize_image(question.image) for question in questions])
        rows = [{**asdict(prompt), "frame": frame} for prompt, frame in zip(prompts, frames, strict=True)]
        tails = [dialogue.tail for dialogue in dialogues]
        answers = {
            index: decoded.text
            for finished in decode_greedily(self.backend, preprocessor, self.backend.run("question", rows), tails)
            for index, decoded in finished.items()
        }
        return [answers[index] for index in range(len(questions))]

    def start(self, instruction: str, seed: int | Sequence[int] = 0) -> Mission:
        """Encode `instruction`, and return a new mission. `seed` gives the same noise on every backend."""
        return self.start_all([instruction], [seed])[0]

    def step(
        self,
        mission: Mission,
        image: Image | Array,
        pose: ArrayLike = (0.0, 0.0, 0.0, 0.0),
        committed: ArrayLike = (),
        flown: ArrayLike = (),
        camera: Camera | None = None,
    ) -> Plan:
        """Add an observation to `mission`, and predict the next waypoints.

        Args:
            image: An RGB frame.
            pose: The x, y, z and yaw at which `image` was captured, in any fixed coordinate frame.
            committed: Poses in the same coordinate frame that will be executed regardless. The plan starts with them.
            flown: The poses measured since the last step, up to now. Past actions are derived from them, or by
                default from `pose` alone.
            camera: The camera that captured `image`, as for `preprocess`.
        """
        (plan,) = self.step_all(
            [mission], [image], np.array([pose]), committed=[committed], flown=[flown], camera=camera
        )
        return plan

    def observe_frames(
        self, mission: Mission, images: Sequence[Image | Array], poses: Array, camera: Camera | None = None
    ) -> None:
        """Add `images`, captured by `camera` at `poses`, to the history of `mission` without predicting waypoints."""
        poses = _parse_poses(poses, "pose")
        frames = self._encode_images(images, camera) if images else []
        for pose, frame in zip(poses, frames, strict=True):
            self._update_mission(mission, pose, frame, measured_poses=pose[None])
        self._encode_events([mission])

    def start_all(self, instructions: Sequence[str], seeds: Sequence[int | Sequence[int]]) -> list[Mission]:
        """Start one mission for each of `instructions` and `seeds`, as one batch."""
        preprocessor = self.preprocessor
        prompts = [
            asdict(preprocessor.build_prompt([preprocessor.tokenize_instruction(text)], preprocessor.navigation_length))
            for text in instructions
        ]
        prefills = self.backend.run("instruction", prompts)
        return [
            Mission(instruction={**prompt, **prefill}, noise=np.random.default_rng(seed))
            for prompt, prefill, seed in zip(prompts, prefills, seeds, strict=True)
        ]

    def step_all(
        self,
        missions: Sequence[Mission],
        images: Sequence[Image | Array],
        poses: Array,
        committed: Sequence[ArrayLike] | None = None,
        flown: Sequence[ArrayLike] | None = None,
        camera: Camera | None = None,
    ) -> list[Plan]:
        """Run `step` for `missions` as one batch.

        `images`, `poses`, `committed` and `flown` have one item per mission, and all missions share `camera`.
        """
        # Copy, because the caller may write the next pose into the same array.
        poses = np.array(poses, dtype=float)
        require(
            poses.shape == (len(missions), 4) and np.isfinite(poses).all(),
            "A pose must be four finite numbers: x, y, z and yaw.",
        )
        committed = [()] * len(poses) if committed is None else committed
        flown = [()] * len(poses) if flown is None else flown
        prefixes = [self._build_prefix(waypoints, pose) for waypoints, pose in zip(committed, poses, strict=True)]
        paths = [_parse_poses(path, "pose in `flown`") for path in flown]
        frames = self._encode_images(images, camera)
        for mission, pose, frame, path in zip(missions, poses, frames, paths, strict=True):
            self._update_mission(mission, pose, frame, measured_poses=path if len(path) else pose[None])
        self._encode_events(missions)
        rows = list(map(self._build_step_inputs, missions, prefixes))
        outputs = self.backend.run("step", rows)
        if self.reasoning:
            return self._decode_plans(rows, outputs, self.reasoning)
        return list(map(self._build_plan, outputs, prefixes))

    def _encode_images(self, images: Sequence[Image | Array], camera: Camera | None) -> list[Any]:
        return self._encode_frames([self.preprocess(image, camera) for image in images])

    def _encode_frames(self, frames: Sequence[Array]) -> list[Any]:
        rows = [{"pixels": frame[None]} for frame in frames]
        return [outputs["tokens"] for outputs in self.backend.run("vision", rows)]

    def _decode_plans(
        self, step_inputs: Sequence[NamedTensors], prefills: Sequence[NamedTensors], reasoning: ReasoningSpec
    ) -> list[Plan]:
        """Decode a completion after each of `prefills`. Waypoints are conditioned only on that generated text."""
        named_outputs = list(map(self._fetch_head_outputs, prefills))
        # The named outputs that the step graph lacks belong to the reasoning head, and follow its completion.
        needs_waypoint_graph = self.head == WAYPOINT_HEAD or any(
            len(outputs) < len(self.output_names) for outputs in named_outputs
        )
        plans: dict[int, Plan] = {}
        for finished in decode_greedily(self.backend, self.preprocessor, prefills):
            for index, decoded in finished.items():
                completion = parse_completion(decoded.text, reasoning.thinking, ACTIONS)
                plans[index] = reasoning.build_language_plan(completion, self.waypoints.horizon)
            if not needs_waypoint_graph:
                continue
            rows = [{**decoded.cache, "noise": step_inputs[index]["noise"]} for index, decoded in finished.items()]
            for index, outputs in zip(finished, self.backend.run("waypoints", rows), strict=True):
                named_outputs[index] |= self._fetch_head_outputs(outputs)
                reply = plans[index].reply
                if self.head == WAYPOINT_HEAD and reply and reply.action:
                    plans[index] = replace(self._build_plan(outputs, np.empty((0, 4))), reply=reply)
        return [replace(plans[index], outputs=outputs) for index, outputs in enumerate(named_outputs)]

    def _build_prefix(self, committed: ArrayLike, pose: Array) -> Array:
        """Return the `committed` waypoints in the body frame at `pose`, with unwrapped yaw."""
        waypoints = _parse_poses(committed, "committed waypoint")
        if not len(waypoints):
            return waypoints
        require(
            len(waypoints) <= self.max_committed,
            f"{len(waypoints)} waypoints are committed, but the policy was trained to continue at most "
            f"{self.max_committed}. Commit fewer, or train with a higher heads.flow.max_committed.",
        )
        prefix = to_body(waypoints, pose)
        prefix[:, 3] = np.unwrap(np.append(0.0, prefix[:, 3]))[1:]
        return prefix

    def _update_mission(self, mission: Mission, pose: Array, frame: Any, measured_poses: Array) -> None:
        config = self.preprocessor.config
        if config.past_actions:
            mission.actions = mission.actions or ActionHistory(
                config.past_actions, config.action_spacing, measured_poses[0], self.waypoints.action_scale
            )
            for measured_pose in measured_poses:
                mission.actions.observe(measured_pose)
        if config.event_slots:
            mission.event_log = mission.event_log or EventLog(config.events, pose, frame)
            mission.event_log.observe(pose, frame)
        mission.history = mission.history or ObservationHistory(config, pose, frame)
        mission.history.observe(pose, frame)

    def _encode_events(self, missions: Sequence[Mission]) -> None:
        """Encode the new events of `missions`, and drop the embeddings of evicted events."""
        for mission in missions:
            events = mission.event_log.events if mission.event_log else ()
            mission.event_embeddings = {event: mission.event_embeddings.get(event) for event in events}
        new_events = [
            (mission, event)
            for mission in missions
            for event, embedding in mission.event_embeddings.items()
            if embedding is None
        ]
        if not new_events:
            return
        rows = [
            {
                "actions": event.actions[None],
                "length": np.array([event.length]),
                "first": event.anchors[0],
                "last": event.anchors[1],
            }
            for _, event in new_events
        ]
        for (mission, event), outputs in zip(new_events, self.backend.run("event", rows), strict=True):
            mission.event_embeddings[event] = outputs["content"]

    def _build_step_inputs(self, mission: Mission, prefix: Array) -> NamedTensors:
        assert mission.history
        committed = np.zeros((1, self.waypoints.horizon, 4), np.float32)
        committed[0, : len(prefix)] = prefix
        inputs = {
            **mission.instruction,
            **{f"frame_{index}": tokens for index, tokens in enumerate(mission.history.frames)},
            "state": mission.history.state[None],
            "noise": mission.noise.standard_normal((1, *self.noise_shape), dtype=np.float32),
            "committed": committed,
            "committed_mask": np.arange(self.waypoints.horizon)[None] < len(prefix),
        }
        if mission.actions:
            inputs["past_actions"] = np.array([mission.actions.actions])
        if mission.event_log:
            ages = mission.event_log.ages
            embeddings = list(mission.event_embeddings.values())
            slots = [inputs["no_event"]] * (len(ages) - len(embeddings)) + embeddings
            inputs["ages"] = ages[None]
            inputs |= {f"event_{index}": embedding for index, embedding in enumerate(slots)}
        return inputs

    def _build_plan(self, outputs: NamedTensors, prefix: Array) -> Plan:
        waypoints = self.backend.fetch(outputs["waypoints"])[0].astype(float)
        stop = self.backend.fetch(outputs["stop"])[0].astype(float)
        require(np.isfinite(waypoints).all() and np.isfinite(stop).all(), "The policy's output is not finite.")
        # The graph also returns the prefix, but rounded to fp32, and without yaw if the head predicts none.
        predicted = waypoints[len(prefix) :]
        if predicted.shape[-1] == 3:
            predicted = add_headings(predicted, prefix[-1] if len(prefix) else np.zeros(4))
        return Plan(waypoints=np.vstack([prefix, predicted]), stop=stop, outputs=self._fetch_head_outputs(outputs))

    def _fetch_head_outputs(self, outputs: NamedTensors) -> dict[str, Array]:
        # Copy, because a view would keep the whole batch in memory.
        return {name: np.array(self.backend.fetch(value)[0]) for name, value in select_head_outputs(outputs).items()}


def _copy_containers(source: T) -> T:
    """Copy `source` and its list and deque attributes. Their items are immutable or on a device, and stay shared."""
    if source is None:
        return source
    clone = copy.copy(source)
    for name, value in vars(source).items():
        if isinstance(value, list | deque):
            setattr(clone, name, copy.copy(value))
    return clone


def _parse_poses(values: ArrayLike, description: str) -> Array:
    poses = np.array(values, dtype=float)
    if not poses.size:
        return np.empty((0, 4))
    require(
        poses.shape[1:] == (4,) and np.isfinite(poses).all(),
        f"Each {description} must be four finite numbers: x, y, z and yaw.",
    )
    return poses
