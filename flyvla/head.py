"""The `Head` base class, its inputs and its training targets."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from flyvla.action_scale import OPENFLY_SCALE, ActionScale
from flyvla.runtime.history import STATE_SIZE
from flyvla.runtime.reasoning import REASONING_HEADS, ReasoningSpec
from flyvla.waypoints import MotionPrototype, WaypointConfig

IGNORE_INDEX = -100
# The built-in values of `Head.target_names`.
DEPTH = "depth"
GROUNDING = "grounding"
# The trunk width of a head that is built only to read its `reasoning`. Most attention head counts divide it.
PLACEHOLDER_WIDTH = 384


@dataclass(frozen=True)
class ActionPrefix:
    """The first waypoints of the next chunk, which are executed while that chunk is computed."""

    waypoints: Float[Tensor, "batch horizon 4"]  # in the body frame at the observation
    mask: Bool[Tensor, "batch horizon"]


@dataclass(frozen=True)
class Context:
    """The trunk's final hidden states, as the input of one head."""

    hidden: Float[Tensor, "batch tokens width"]  # the shared tokens, then this head's queries
    mask: Bool[Tensor, "batch tokens"]  # false for padding and for empty memory slots
    image: Float[Tensor, "batch cells width"]  # the tokens of the current frame, in row-major order
    queries: Float[Tensor, "batch queries width"]
    state: Float[Tensor, "batch state"]
    committed: ActionPrefix | None = None
    compute_logits: Callable[[Tensor], Tensor] | None = None  # maps hidden states to next-token logits
    completion_hidden: Float[Tensor, "batch completion width"] | None = None  # predicts each completion token


@dataclass(frozen=True)
class Chunk:
    """A batch of waypoint sequences, predicted by a head or taken from the expert."""

    waypoints: Float[Tensor, "batch horizon axes"]  # x, y, z and optionally yaw, in the body frame at the observation
    stop: Float[Tensor, "batch horizon"]  # the probability that the episode has ended at each waypoint


@dataclass(frozen=True)
class GroundingTargets:
    """The landmarks that are visible in each cell of the current frame."""

    attributes: Float[Tensor, "batch cells attributes"]  # 1 for each color, shape and size in the cell
    goals: Float[Tensor, "batch cells 2"]  # 1 if the cell contains the current goal, and likewise the next goal
    offsets: Float[Tensor, "batch 2 3"]  # the positions of both goals, in meters in the body frame
    boxes: Float[Tensor, "batch 2 4"]  # left, top, right and bottom of both goals, as fractions of the frame


@dataclass(frozen=True)
class VqaTargets:
    """The targets of a VQA batch. The goals in `grounding` are the objects that each question refers to."""

    labels: Int[Tensor, "batch tokens"]  # the next token where it belongs to an answer, and otherwise `IGNORE_INDEX`
    grounding: GroundingTargets | None = None


@dataclass(frozen=True)
class Targets:
    """The targets of a navigation batch. `targets[name]` returns a target that a head lists in `target_names`."""

    chunk: Chunk
    extra: Mapping[str, Any] = field(default_factory=dict)
    completion_ids: Int[Tensor, "batch completion"] | None = None  # padded at the end with `IGNORE_INDEX`

    def __getitem__(self, name: str) -> Any:
        if name not in self.extra:
            raise KeyError(f'Targets has no "{name}", only {list(self.extra)}. Add it to the head\'s target_names.')
        return self.extra[name]


@dataclass(frozen=True)
class HeadShape:
    """The input and output sizes that a head is built for."""

    width: int
    state_size: int
    horizon: int
    action_scale: ActionScale = OPENFLY_SCALE
    image_grid: tuple[int, int] = (1, 1)  # the rows and columns of `Context.image`


class Head(nn.Module):
    """The base class of heads. The attributes below declare a head's capabilities.

    A head is built as `Head(config, shape)`, where `config` is an instance of its `Config` dataclass.
    """

    # Embeddings that the trunk runs after the shared tokens. No other head attends to them.
    queries: nn.Parameter | None
    # Targets that the head reads as `targets[name]`: `DEPTH`, `GROUNDING` or the import path of a `TargetBuilder`.
    target_names: tuple[str, ...] = ()
    metric_names: tuple[str, ...] = ()  # the keys that `compute_metrics` returns
    output_names: tuple[str, ...] = ()  # the keys that `predict_outputs` returns
    learns_navigation = True  # it implements `losses`
    learns_answers = False  # it implements `answer_losses`
    writes_text = False  # the policy can answer questions
    # The shape of the standard normal noise that `predict` takes per sample. None if it predicts no waypoints.
    noise_shape: tuple[int, ...] | None = None
    max_committed = 0  # the most waypoints that `predict` can continue from `context.committed`
    # State-dict keys that are not inherited from a policy with a different `HeadShape.action_scale`.
    action_scale_keys: tuple[str, ...] = ()
    # The `KEY=VALUE` setting that trains a reasoning head without rationales. Error messages suggest it.
    no_rationale_setting: str | None = None

    def __init__(self) -> None:
        super().__init__()
        self.register_parameter("queries", None)

    @property
    def reasoning(self) -> ReasoningSpec | None:
        """The settings of the completion that precedes this head's queries, or None if it has no completion."""
        return None

    @property
    def aliases(self) -> tuple[str, ...]:
        """Further names that select this head in `eval.head` and `--head`: the modes in which a pilot can run it."""
        return REASONING_HEADS if self.reasoning else ()

    @classmethod
    def read_reasoning_spec(cls, config: Any, waypoints: WaypointConfig) -> ReasoningSpec | None:
        """Return the `reasoning` of a head with `config` and `waypoints`, before a trunk exists to build it for."""
        if cls.reasoning is Head.reasoning:
            return None
        factory: Callable[..., Head] = cls
        shape = HeadShape(
            width=PLACEHOLDER_WIDTH,
            state_size=STATE_SIZE,
            horizon=waypoints.horizon,
            action_scale=waypoints.action_scale,
        )
        # Initializing the placeholder must not change the random weights of the real policy.
        with torch.random.fork_rng(devices=[]):
            return factory(config, shape).reasoning

    def fit(self, chunks: Iterable[Chunk]) -> None:
        """Set buffers from the expert's `chunks` of the training split. It is called once, before training."""

    def widen(self, chunks: Iterable[Chunk]) -> None:
        """Extend the limits that `fit` set to `chunks` before fine-tuning, without changing the predictions."""

    def losses(self, context: Context, targets: Targets) -> dict[str, Tensor]:
        """Return named losses of `context` against `targets`, summed over the batch.

        Training divides them by `counts` and multiplies them by the head's `weight`.
        """
        raise NotImplementedError

    def query_losses(self, context: Context, targets: Targets) -> dict[str, Tensor]:
        """Return the `losses` of `context` against `targets`, except those on the completion's tokens."""
        return self.losses(context, targets)

    def counts(self, targets: Targets) -> dict[str, Tensor]:
        """Return the number of terms in `targets` for each loss that does not have one term per sample.

        Counts are summed over the global batch first, so gradient accumulation does not change the update.
        """
        return {}

    def answer_losses(self, context: Context, answers: VqaTargets) -> dict[str, Tensor]:
        """Return named losses against the VQA targets `answers`, summed over the batch. `context` has no queries."""
        raise NotImplementedError

    def answer_counts(self, answers: VqaTargets) -> dict[str, Tensor]:
        """Return the number of terms in `answers` for each of `answer_losses` that does not have one per sample."""
        return {}

    def compute_metrics(self, context: Context, targets: Targets) -> dict[str, Tensor]:
        """Return each of `metric_names` for `context` against `targets`, with shape [batch].

        Evaluation averages them over the frames of each split, and skips samples whose value is NaN.
        """
        return {}

    def prototypes(self) -> list[MotionPrototype]:
        """Return the typical chunks that `fit` found, which the report plots."""
        return []

    def predict(self, context: Context, noise: Tensor) -> Chunk:
        """Return waypoints for `context` and `noise`. Use only tensor operations, so that it can be exported."""
        raise NotImplementedError

    def predict_outputs(self, context: Context) -> dict[str, Tensor]:
        """Return each of `output_names` for `context`, batch first. Use only tensor operations, as in `predict`."""
        return {}
