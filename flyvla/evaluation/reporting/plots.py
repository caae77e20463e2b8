"""The Matplotlib charts of the report."""

import io
from collections.abc import Mapping, Sequence

import numpy as np
from matplotlib.figure import Figure

from flyvla.geometry import Array, compute_arc_lengths
from flyvla.waypoints import MotionPrototype


def plot_error_curves(curves: Mapping[str, Array]) -> bytes:
    """Return a PNG chart of `curves`, which maps each label to the mean error at each waypoint index."""
    figure = Figure(figsize=(6, 3), layout="constrained")
    axes = figure.add_subplot(xlabel="Waypoint", ylabel="Mean error (m)")
    for name, errors in curves.items():
        axes.plot(np.arange(1, len(errors) + 1), errors, marker="o", label=name)
    axes.set_ylim(bottom=0)
    axes.legend(frameon=False)
    return _encode_png(figure)


def plot_prototypes(prototypes: Sequence[MotionPrototype]) -> bytes:
    """Return a PNG chart of the top view, the side view and the progress of `prototypes`."""
    figure = Figure(figsize=(10, 3.2), layout="constrained")
    top_axes = figure.add_subplot(1, 3, 1, title="Top view", xlabel="Left (m)", ylabel="Forward (m)")
    side_axes = figure.add_subplot(1, 3, 2, title="Side view", xlabel="Path length (m)", ylabel="Up (m)")
    # A chunk that stops early overlaps one that continues, so only this panel distinguishes them.
    progress_axes = figure.add_subplot(1, 3, 3, title="Progress", xlabel="Waypoint", ylabel="Path length (m)")
    for prototype in prototypes:
        path = np.vstack([np.zeros(3), prototype.path])
        arc_lengths = compute_arc_lengths(path)
        top_axes.plot(path[:, 1], path[:, 0], marker=".", label=f"{prototype.frequency:.0%}")
        side_axes.plot(arc_lengths, path[:, 2], marker=".")
        progress_axes.plot(arc_lengths, marker=".")
    top_axes.invert_xaxis()
    for axes in (top_axes, side_axes):
        axes.set_aspect("equal", "datalim")
    figure.legend(title="Frequency", loc="outside right center", frameon=False)
    return _encode_png(figure)


def _encode_png(figure: Figure) -> bytes:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=150)
    return buffer.getvalue()
