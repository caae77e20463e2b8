"""The Motion-Structured Prior (OpenFlyV2 section 4.4): a source distribution of plausible trajectories."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn import functional as F

from flyvla.errors import require, require_positive
from flyvla.head import Chunk, Context, HeadShape
from flyvla.heads.trajectory_clustering import Trajectories, cluster_shapes, compute_increments
from flyvla.waypoints import MotionPrototype

# Added to each variance, in square meters, so that a class with zero variance still has a Cholesky factor.
JITTER = 1e-6
MAX_CLASSES = 256
UNUSED_CLASS_LOGIT = -1e4
# Above this many chunks, `fit` subsamples the episodes, because it copies each chunk several times.
MAX_FITTED_CHUNKS = 1_000_000


@dataclass
class MotionPriorConfig:
    """The settings of `MotionStructuredPrior`."""

    classes: int = 4  # the paper's K
    alpha: float = 0.5  # scales the perturbation
    correction: float = 0.5  # the logit adjustment: `correction * log(frequency)` is subtracted from each logit
    weight: float = 0.1

    def __post_init__(self) -> None:
        require_positive(self, "classes", "weight")
        require(self.classes <= MAX_CLASSES, f"classes is {self.classes}, expected at most {MAX_CLASSES}.")
        for key, value in {"alpha": self.alpha, "correction": self.correction}.items():
            require(0 <= value < float("inf"), f"{key} is {value}, expected 0 or more.")


@dataclass(frozen=True)
class MotionPrediction:
    """The predicted logit, path length and total yaw of each motion class."""

    logits: Float[Tensor, "batch classes"]
    lengths: Float[Tensor, "batch classes"]  # the paper's L, in meters
    turns: Float[Tensor, "batch classes"]  # the paper's Phi, in radians


class MotionStructuredPrior(nn.Module):
    """The prior that `config` describes, on steps in meters, with an MLP of `width` on a trunk of `shape`.

    If the data have fewer distinct shapes than classes, the last classes have frequency zero.
    """

    centres: Float[Tensor, "classes horizon 3"]
    shares: Float[Tensor, "classes horizon"]  # each step's horizontal length, as a fraction of the path length
    yaws: Float[Tensor, "classes horizon"]
    climbs: Float[Tensor, "classes horizon"]
    factors: Float[Tensor, "classes flat flat"]  # the paper's C
    frequencies: Float[Tensor, " classes"]
    typical_length: Float[Tensor, ""]

    def __init__(self, config: MotionPriorConfig, shape: HeadShape, width: int) -> None:
        super().__init__()
        self.config = config
        classes = config.classes
        horizon = shape.horizon
        self.register_buffer("centres", torch.zeros(classes, horizon, 3))
        for name in ("shares", "yaws", "climbs"):
            self.register_buffer(name, torch.zeros(classes, horizon))
        self.register_buffer("factors", torch.zeros(classes, 3 * horizon, 3 * horizon))
        self.register_buffer("frequencies", torch.eye(classes)[0].clone())
        self.register_buffer("typical_length", torch.ones(()))
        self.norm = nn.LayerNorm(shape.width)
        self.hidden = nn.Linear(shape.width + shape.state_size, width)
        self.readout = nn.Linear(width, 3 * classes)
        nn.init.zeros_(self.readout.weight)
        nn.init.zeros_(self.readout.bias)

    def fit(self, chunks: Iterable[Chunk]) -> None:
        """Cluster the shapes of `chunks`, and set each class's prototype, frequency and covariance."""
        points = [chunk.waypoints[..., :3] for chunk in chunks]
        # The stride is odd because mirror images are at every other index.
        stride = 1 + 2 * (sum(map(len, points)) // MAX_FITTED_CHUNKS)
        trajectories = Trajectories(torch.cat(points[::stride]))
        moving = Trajectories(trajectories.points[trajectories.moving])
        require(len(moving.points), "No training chunk moves, so prior=motion cannot be fitted. Set prior=gaussian.")
        centers = cluster_shapes(moving.shapes, self.config.classes)
        cluster_count = len(centers)
        self.centres[:cluster_count] = centers
        self.typical_length.copy_(moving.lengths.mean())

        # The mean of different shapes is shorter than each of them, so renormalize the centers to length 1.
        prototypes = Trajectories(centers * self.typical_length)
        steps = compute_increments(prototypes.shapes)
        self.shares[:cluster_count] = steps[..., :2].norm(dim=-1)
        self.climbs[:cluster_count] = steps[..., 2]
        self.yaws[:cluster_count] = prototypes.yaws

        self.frequencies.copy_((torch.arange(self.config.classes) < cluster_count).float())
        labels = self.find_nearest_class(moving.shapes)
        self.frequencies.copy_(labels.bincount(minlength=self.config.classes) / len(labels))
        for label in labels.unique():
            covariance = compute_increments(moving.points[labels == label]).flatten(1).double().T.cov(correction=0)
            self.factors[label] = torch.linalg.cholesky(covariance + JITTER * torch.eye(len(covariance)))

    def forward(self, context: Context) -> MotionPrediction:
        """Predict the motion from the last query and the robot state in `context`."""
        features = torch.cat([self.norm(context.queries[:, -1]), context.state], dim=-1)
        logits, lengths, turns = self.readout(F.silu(self.hidden(features))).float().chunk(3, dim=-1)
        return MotionPrediction(
            logits=logits.masked_fill(self._unused_mask, UNUSED_CLASS_LOGIT),
            lengths=(1 + lengths) * self.typical_length,
            turns=turns + self._total_yaws,
        )

    def sample(
        self, motion: MotionPrediction, noise: Float[Tensor, "batch horizon 3"]
    ) -> Float[Tensor, "batch horizon 3"]:
        """Return steps for the class that `motion` predicts, perturbed by `noise` (equation 2)."""
        classes = self.select_class(motion)
        mean = self.compute_mean(
            classes, _gather_class(motion.lengths, classes).clamp(min=0), _gather_class(motion.turns, classes)
        )
        perturbation = (self.factors[classes] * noise.flatten(1)[:, None]).sum(-1)
        return mean + self.config.alpha * perturbation.view_as(mean)

    def select_class(self, motion: MotionPrediction) -> Int[Tensor, " batch"]:
        """Return the class of `motion` with the highest prior-corrected logit."""
        frequencies = self.frequencies.masked_fill(self._unused_mask, 1.0)
        return (motion.logits - self.config.correction * frequencies.log()).argmax(-1)

    def compute_mean(self, classes: Tensor, lengths: Tensor, turns: Tensor) -> Float[Tensor, "batch horizon 3"]:
        """Return the paper's mu: the steps of the prototypes `classes`, at path `lengths` and total yaws `turns`."""
        # The remaining yaw is distributed along the path. Scaling the profile could never bend a straight prototype.
        progress = torch.arange(1, self.yaws.shape[1] + 1, device=classes.device) / self.yaws.shape[1]
        yaws = self.yaws[classes] + (turns - self._total_yaws[classes])[:, None] * progress
        fractions = self.shares[classes]
        return lengths[:, None, None] * torch.stack(
            [fractions * yaws.cos(), fractions * yaws.sin(), self.climbs[classes]], -1
        )

    def compute_losses(self, motion: MotionPrediction, chunk: Chunk) -> dict[str, Tensor]:
        """Return the losses of `motion` against `chunk`, summed over the batch.

        A stationary chunk has no shape, so it trains only the length of the predicted class.
        """
        trajectories = Trajectories(chunk.waypoints[..., :3])
        labels = torch.where(
            trajectories.moving, self.find_nearest_class(trajectories.shapes), self.select_class(motion)
        )
        losses = {
            "class": F.cross_entropy(motion.logits, labels, reduction="none") * trajectories.moving,
            "length": (_gather_class(motion.lengths, labels) - trajectories.lengths).abs() / self.typical_length,
            "turn": (_gather_class(motion.turns, labels) - trajectories.yaws[:, -1]).abs() * trajectories.moving,
        }
        return {name: self.config.weight * loss.sum() for name, loss in losses.items()}

    def find_nearest_class(self, shapes: Float[Tensor, "batch horizon 3"]) -> Int[Tensor, " batch"]:
        """Return the class whose center is nearest to each of `shapes`."""
        return (
            torch.cdist(shapes.flatten(1), self.centres.flatten(1)).masked_fill(self._unused_mask, torch.inf).argmin(-1)
        )

    def prototypes(self) -> list[MotionPrototype]:
        """Return the mean path of each used class at the typical length, with its frequency."""
        classes = torch.nonzero(~self._unused_mask)[:, 0]
        paths = self.compute_mean(classes, self.typical_length.expand(len(classes)), self._total_yaws[classes]).cumsum(
            1
        )
        pairs = zip(self.frequencies[classes].tolist(), paths.tolist(), strict=True)
        return [MotionPrototype(frequency, path) for frequency, path in pairs]

    @property
    def _unused_mask(self) -> Bool[Tensor, " classes"]:
        return self.frequencies == 0

    @property
    def _total_yaws(self) -> Float[Tensor, " classes"]:
        return self.yaws[:, -1]


def _gather_class(values: Float[Tensor, "batch classes"], classes: Int[Tensor, " batch"]) -> Float[Tensor, " batch"]:
    return values.gather(1, classes[:, None])[:, 0]
