"""Simulated inference latency (OpenFlyV2 section 4.7)."""

from dataclasses import dataclass

from flyvla.errors import require
from flyvla.runtime.pilot import Pilot


@dataclass(frozen=True)
class LatencyModel:
    """Each chunk arrives `waypoints` waypoint periods after its frame was captured.

    If `asynchronous`, the drone executes the previous chunk in the meantime. Otherwise it hovers.
    """

    waypoints: int = 0
    asynchronous: bool = True

    @property
    def committed_count(self) -> int:
        """The number of waypoints that are executed while the next chunk is computed."""
        return self.waypoints if self.asynchronous else 0

    def get_execute_count(self, pilot: Pilot) -> int:
        """Return the number of waypoints between two observations of `pilot`, which computes one chunk at a time."""
        return max(pilot.execute, self.committed_count)

    def require_supported(self, pilot: Pilot) -> None:
        """Raise a UserError if `pilot` was not trained to continue `committed_count` committed waypoints."""
        require(
            self.committed_count <= pilot.max_committed,
            f"eval.latency is {self.waypoints}, but the policy was trained to continue at most {pilot.max_committed} "
            "committed waypoints. Train with a higher heads.flow.max_committed, or set eval.asynchronous=false.",
        )


ZERO_LATENCY = LatencyModel()
