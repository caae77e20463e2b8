"""Length-normalized trajectory shapes, and their k-means clustering (OpenFlyV2 section 4.4)."""

import math
from dataclasses import dataclass

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from flyvla.geometry import MIN_HEADING_STEP, MIN_MOTION

MAX_CLUSTERED_CHUNKS = 20_000  # the other chunks are only assigned to clusters
# Shapes that are equal to this many decimals count as duplicates.
DECIMALS = 3


def compute_increments(waypoints: Float[Tensor, "batch horizon axes"]) -> Float[Tensor, "batch horizon axes"]:
    """Return the step to each of `waypoints` from the previous one, starting at the origin."""
    return waypoints - torch.nn.functional.pad(waypoints[:, :-1], (0, 0, 1, 0))


@dataclass(frozen=True)
class Trajectories:
    """A batch of paths, and the features that the motion prior uses."""

    points: Float[Tensor, "batch horizon 3"]  # in meters from the chunk's origin

    @property
    def lengths(self) -> Float[Tensor, " batch"]:
        return compute_increments(self.points).norm(dim=-1).sum(1)

    @property
    def moving(self) -> Bool[Tensor, " batch"]:
        return self.lengths >= MIN_MOTION

    @property
    def shapes(self) -> Float[Tensor, "batch horizon 3"]:
        return self.points / self.lengths.clamp(min=1e-6)[:, None, None]

    @property
    def yaws(self) -> Float[Tensor, "batch horizon"]:
        """The accumulated yaw at each step. It follows the steps' direction, and is held during a climb or a stop."""
        steps = compute_increments(self.points)
        horizontal_lengths = steps[..., :2].norm(dim=-1)
        # Where waypoints are closer together than MIN_HEADING_STEP, the threshold shrinks with their spacing.
        has_heading = horizontal_lengths > (self.lengths[:, None] / (4 * horizontal_lengths.shape[1])).clamp(
            max=MIN_HEADING_STEP
        )
        heading_indices = (
            (has_heading * torch.arange(1, has_heading.shape[1] + 1, device=has_heading.device)).cummax(1).values
        )
        headings = torch.nn.functional.pad(torch.atan2(steps[..., 1], steps[..., 0]), (1, 0)).gather(1, heading_indices)
        return ((compute_increments(headings[..., None])[..., 0] + math.pi) % math.tau - math.pi).cumsum(1)


def cluster_shapes(shapes: Float[Tensor, "batch horizon 3"], class_count: int) -> Float[Tensor, "clusters horizon 3"]:
    """Return the k-means centers of `shapes`: `class_count` of them, or fewer if there are fewer distinct shapes."""
    # Importing scikit-learn takes a second, and inference does not need it.
    from sklearn.cluster import KMeans

    indices = torch.randperm(len(shapes), generator=torch.Generator().manual_seed(0))[:MAX_CLUSTERED_CHUNKS]
    unique_shapes, counts = shapes[indices].flatten(1).round(decimals=DECIMALS).unique(dim=0, return_counts=True)
    kmeans = KMeans(min(class_count, len(unique_shapes)), n_init=4, random_state=0)
    kmeans.fit(unique_shapes.double().numpy(), sample_weight=counts.numpy())
    return torch.from_numpy(kmeans.cluster_centers_).float().unflatten(1, (-1, 3))
