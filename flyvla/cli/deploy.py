"""`flyvla engine`, `verify`, `fly` and `serve`, for the onboard computer. With a bundle, none imports torch."""

import time
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from flyvla.cli.options import FlowSteps, Fov, HeadName, Instruction, Pitch, PolicyPath, Seed, TrustCode, print_json
from flyvla.errors import UserError, require

BundlePath = Annotated[Path, typer.Argument(metavar="BUNDLE", help="A directory written by `flyvla export`.")]
BackendName = Annotated[
    str | None,
    typer.Option(help="tensorrt or onnxruntime. Default: tensorrt, if it is installed and a GPU is available."),
]


def build_engines(
    bundle_path: BundlePath,
    rebuild: Annotated[bool, typer.Option("--rebuild", help="Also rebuild engines that are cached.")] = False,
) -> None:
    """Build a bundle's TensorRT engines for this machine."""
    from flyvla.runtime.bundle import Bundle
    from flyvla.runtime.tensorrt.engines import EngineCache

    engine_cache = EngineCache(Bundle.from_directory(bundle_path))
    typer.echo(f"{engine_cache.version}, for {engine_cache.gpu or 'any RTX GPU (no GPU was detected)'}")
    for graph_name in engine_cache.bundle.graphs:
        engine_path = engine_cache.get_engine_path(graph_name)
        if rebuild or not engine_path.exists():
            start_time = time.monotonic()
            engine_cache.build_engine(graph_name)
            typer.echo(f"{engine_path}: built in {time.monotonic() - start_time:.0f} s")
        else:
            typer.echo(f"{engine_path}: cached")


def verify_bundle(
    bundle_path: BundlePath,
    backend: BackendName = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the result as JSON.")] = False,
) -> None:
    """Run a bundle's parity check on this machine. Print its error, the latency of each graph and the decision rate."""
    from flyvla.runtime.bundle import Bundle
    from flyvla.runtime.tensorrt import select_backend

    bundle = Bundle.from_directory(bundle_path)
    backend = backend or select_backend()
    pilot = bundle.create_pilot(backend)
    failure_message = f"{bundle_path} fails on {backend}"
    # The first run also warms up the backend, so only the second is reported.
    bundle.verify(pilot, failure_message)
    result = bundle.verify(pilot, failure_message)
    precision = bundle.manifest["precision"]
    tolerance = bundle.tolerance.metres
    if as_json:
        return print_json({"backend": backend, "precision": precision, "tolerance": tolerance, **asdict(result)})
    typer.echo(f"{bundle_path} passes the parity check in {precision} on {backend}.")
    typer.echo(f"Error: max {result.error:.3g} m, mean {result.mean_error:.3g} m, tolerance {tolerance:g} m")
    if result.tokens:
        typer.echo(f"Tokens: {result.differing_tokens} of {result.tokens} differ")
    latencies = (f"{graph_name} {milliseconds:.1f} ms" for graph_name, milliseconds in result.milliseconds.items())
    typer.echo(f"Latency: {', '.join(latencies)}")
    typer.echo(f"Rate: {result.decisions_a_second:.1f} decisions per second")


def fly_instruction(
    bundle_path: BundlePath,
    instruction: Instruction,
    link: Annotated[str, typer.Option(help="The autopilot: a serial device, udpin:HOST:PORT or tcp:HOST:PORT.")],
    camera: Annotated[str, typer.Option(help="An OpenCV device index, a video file or a stream URL.")],
    fov: Annotated[float, typer.Option(help="The camera's horizontal field of view, in degrees.")],
    pitch: Pitch,
    floor: Annotated[float, typer.Option(help="Minimum altitude, in meters above the autopilot's local origin.")],
    ceiling: Annotated[float, typer.Option(help="Maximum altitude, in meters above the autopilot's local origin.")],
    radius: Annotated[float, typer.Option(help="Maximum horizontal distance from the start position, in meters.")],
    speed: Annotated[float, typer.Option(help="Maximum speed, in meters per second.")],
    send: Annotated[bool, typer.Option("--send", help="Send setpoints. If omitted, plans are only logged.")] = False,
    log: Annotated[
        Path | None, typer.Option(help="The log file, which must not exist. Default: flight-TIME.jsonl.")
    ] = None,
    linger: Annotated[
        float | None,
        typer.Option(min=0, help="Seconds to hold position after the flight ends. Default: until the mode changes."),
    ] = None,
    camera_delay: Annotated[
        float, typer.Option(min=0, max=2, help="Seconds from a frame's exposure to its arrival.")
    ] = 0,
    baud: Annotated[int, typer.Option(min=1, help="Baud rate of a serial link.")] = 921600,
    seed: Seed = 0,
    head: HeadName = None,
    backend: BackendName = None,
) -> None:
    """Fly an instruction with a camera and a MAVLink autopilot. Never arms the aircraft or changes its flight mode."""
    from flyvla.aircraft.guidance import FlightLimits
    from flyvla.camera import create_camera, require_view
    from flyvla.runtime.bundle import Bundle
    from flyvla.runtime.tensorrt import select_backend

    try:
        from flyvla.aircraft.camera import VideoCapture
        from flyvla.aircraft.control_loop import POLICY_STOPPED, ControlLoop, open_flight_log
        from flyvla.aircraft.mavlink import MavlinkConnection
    except ImportError as error:
        raise UserError(f"{error}. Install {bundle_path / 'requirements.txt'}, or flyvla's `fly` extra.") from error

    limits = FlightLimits(floor=floor, ceiling=ceiling, radius=radius, speed=speed)
    bundle = Bundle.from_directory(bundle_path)
    backend = backend or select_backend()
    require(
        bundle.manifest["trained_steps"],
        f"{bundle_path} contains an untrained policy, whose waypoints are random. Export a trained policy.",
    )
    # Reject an invalid instruction before any device is opened.
    bundle.preprocessor.tokenize_instruction(instruction)
    with VideoCapture(camera, camera_delay) as capture:
        camera_model = create_camera(fov, pitch, capture.size)
        require_view(camera_model, bundle.cameras)
        pilot = bundle.create_pilot(backend)
        # Check parity before every flight, so that each engine is verified on this hardware and software version.
        result = bundle.verify(pilot, f"{bundle_path} fails its parity check on {backend}, so the flight was canceled")
        typer.echo(f"Verified on {backend}, at {result.decisions_a_second:.1f} decisions per second.")
        if head:
            pilot = pilot.flown_by(head)
        with open_flight_log(log, typer.echo) as log_event, MavlinkConnection(link, baud) as connection:
            log_event(
                "settings", instruction=instruction, bundle=bundle.manifest["checksum"], send=send, **asdict(limits)
            )
            control_loop = ControlLoop(
                pilot=pilot,
                mission=pilot.start(instruction, seed),
                capture=capture,
                camera_model=camera_model,
                connection=connection,
                limits=limits,
                log_event=log_event,
                send_setpoints=send,
            )
            end_reason = control_loop.run(linger)
    raise typer.Exit(0 if end_reason == POLICY_STOPPED else 1)


def serve_policy(
    policy: PolicyPath,
    host: Annotated[
        str, typer.Option(help="The bind address. A non-loopback address exposes the server without authentication.")
    ] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="The TCP port. 0 selects a free one.")] = 5007,
    bgr: Annotated[
        bool, typer.Option("--bgr/--rgb", help="The channel order of the client's images. UAV-Flow sends BGR.")
    ] = True,
    fov: Fov = None,
    pitch: Pitch = 0.0,
    seed: Seed = 0,
    head: HeadName = None,
    flow_steps: FlowSteps = None,
    trust_code: TrustCode = False,
) -> None:
    """Serve the /reset and /predict HTTP endpoints that UAV-Flow's evaluator calls."""
    from flyvla.loading import open_pilot
    from flyvla.runtime.server import PolicyServer, ServerSession

    pilot = open_pilot(policy, head=head, flow_steps=flow_steps, trust_code=trust_code)
    session = ServerSession(pilot=pilot, seed=seed, bgr=bgr, fov=fov, pitch=pitch)
    with PolicyServer(host, port, session) as server:
        typer.echo(f"Serving {policy} at http://{host}:{server.server_port}")
        server.serve_forever()
