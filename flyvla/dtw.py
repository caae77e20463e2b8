"""Dynamic time warping."""

import numpy as np

from flyvla.geometry import Array


def compute_dtw_distance(first: Array, second: Array) -> float:
    """Return the minimum sum of Euclidean distances over the monotonic alignments of `first` and `second`."""
    # The distance is symmetric, so the Python loop runs over the shorter sequence.
    shorter, longer = sorted((first, second), key=len)
    costs = np.append(0.0, np.full(len(longer), np.inf))
    for point in shorter:
        distances = np.linalg.norm(longer - point, axis=1)
        # A cell is reached from the previous row and then along the current row, which is a running minimum.
        cumulative = distances.cumsum()
        entry_costs = np.minimum(costs[1:], costs[:-1])
        costs = np.append(np.inf, cumulative + np.minimum.accumulate(entry_costs - cumulative + distances))
    return float(costs[-1])
