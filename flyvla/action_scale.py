"""The size of one discrete action, and the classification thresholds that are derived from it."""

from dataclasses import dataclass

import numpy as np

# Where one action turns by 30 degrees, a heading change of 7 degrees or more is a turn.
MIN_TURN_FRACTION = 7 / 30


@dataclass(frozen=True)
class ActionScale:
    """The distance and the angle that one discrete action covers."""

    length: float  # meters
    turn_degrees: float

    @property
    def turn(self) -> float:
        """`turn_degrees` in radians."""
        return float(np.radians(self.turn_degrees))

    @property
    def min_turn(self) -> float:
        """The smallest change of heading, in radians, that is classified as a turn."""
        return float(np.radians(self.turn_degrees * MIN_TURN_FRACTION))

    @property
    def max_stop_length(self) -> float:
        """A final step shorter than this is classified as a stop."""
        return self.length / 2


OPENFLY_SCALE = ActionScale(length=3.0, turn_degrees=30.0)
