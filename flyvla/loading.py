"""Opening a policy directory or a bundle as a pilot."""

from dataclasses import replace
from pathlib import Path

from flyvla.errors import require
from flyvla.runtime import Pilot, open_bundle
from flyvla.storage.hub import find_policy, warn_if_unfinished
from flyvla.storage.manifest import BUNDLE, POLICY


def open_pilot(
    path: str | Path,
    head: str | None = None,
    flow_steps: int | None = None,
    trust_code: bool = False,
    realtime: bool = False,
) -> Pilot:
    """Open a policy directory in torch on the best available device, or a bundle on ONNX Runtime without torch.

    Args:
        path: A directory or a Hub id.
        head: The head that predicts waypoints, by default the first. For a reasoning head, "waypoint" or "language".
        flow_steps: Overrides the number of Euler steps of a flow head. A bundle's is fixed at export.
        trust_code: Allow the policy to import heads from outside flyvla.
        realtime: Run a policy directory on a CUDA GPU in bf16, with CUDA graphs for a single mission.
    """
    directory = find_policy(path)
    if BUNDLE.is_format_directory(directory):
        require(
            not realtime,
            f"{directory} is a bundle, and realtime requires a policy directory. "
            "To run a bundle on a GPU, build its engines with `flyvla engine`.",
        )
        pilot = _open_bundle_pilot(directory, head, flow_steps)
        manifest = BUNDLE.read_index(directory)
    else:
        pilot = _open_torch_pilot(directory, head=head, flow_steps=flow_steps, trust_code=trust_code, realtime=realtime)
        manifest = POLICY.read_index(directory)
    return replace(pilot, fingerprint=f"{manifest['checksum']} {head} {flow_steps} {realtime}")


def _open_bundle_pilot(directory: Path, head: str | None, flow_steps: int | None) -> Pilot:
    pilot = open_bundle(directory)
    manifest = BUNDLE.read_index(directory)
    warn_if_unfinished(directory, manifest)
    if head and head in pilot.heads:
        pilot = pilot.flown_by(head)
        head = None
    for key, requested in {"head": head, "flow_steps": flow_steps}.items():
        require(
            requested in (None, manifest[key]),
            f"{directory} was exported with {key}={manifest[key]}. Export it again for {key}={requested}.",
        )
    return pilot


def _open_torch_pilot(
    directory: Path, head: str | None, flow_steps: int | None, trust_code: bool, realtime: bool
) -> Pilot:
    from flyvla.policy.cuda_graph_backend import CudaGraphBackend
    from flyvla.policy.device import select_device
    from flyvla.policy.serialization import load_policy
    from flyvla.policy.torch_backend import TorchBackend, create_torch_pilot

    device = select_device()
    require(not realtime or device == "cuda", "realtime needs a CUDA GPU, and torch finds none. Export a bundle.")
    policy = load_policy(directory, flow_steps, trust_code).to(device)
    return create_torch_pilot(policy, head, CudaGraphBackend if realtime else TorchBackend)
