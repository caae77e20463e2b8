"""`flyvla predict` and `flyvla ask`."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from flyvla.cli.options import FlowSteps, Fov, HeadName, Instruction, Pitch, PolicyPath, Seed, TrustCode

ImagePath = Annotated[Path, typer.Option("--image", help="An image from the drone's camera.")]


def predict_waypoints(
    policy: PolicyPath,
    image_path: ImagePath,
    instruction: Instruction,
    seed: Seed = 0,
    fov: Fov = None,
    pitch: Pitch = 0.0,
    head: HeadName = None,
    flow_steps: FlowSteps = None,
    trust_code: TrustCode = False,
) -> None:
    """Print the waypoints for an image (meters forward, left and up; yaw in radians) and any named head outputs."""
    from flyvla.camera import create_optional_camera
    from flyvla.loading import open_pilot
    from flyvla.storage.images import open_image

    image = open_image(image_path)
    camera = create_optional_camera(fov, pitch, image.size)
    pilot = open_pilot(policy, head=head, flow_steps=flow_steps, trust_code=trust_code)
    plan = pilot.step(pilot.start(instruction, seed), image, camera=camera)
    output = {"waypoints": plan.waypoints.round(4).tolist(), "stop": plan.stop.round(4).tolist()}
    if completion := plan.reply:
        output |= {"reasoning": completion.reasoning, "action": completion.action}
        if not completion.action:
            output["unparseable"] = completion.text
    if plan.outputs:
        output["outputs"] = {name: _convert_to_json(values) for name, values in plan.outputs.items()}
    typer.echo(json.dumps(output))


def answer_question(
    policy: PolicyPath,
    question: Annotated[str, typer.Argument(metavar="QUESTION", help="The question about the image.")],
    image_path: ImagePath,
    box_options: Annotated[
        list[str] | None,
        typer.Option(
            "--box",
            metavar="COLOR=L,T,R,B",
            help="Draw a bounding box on the image first, in percent of its size: cyan=40,20,55,70. Repeatable.",
        ),
    ] = None,
    trust_code: TrustCode = False,
) -> None:
    """Answer a question about an image."""
    from flyvla.loading import open_pilot
    from flyvla.storage.images import open_image
    from flyvla.vqa import draw_box, parse_box_option

    image = open_image(image_path)
    for box_option in box_options or ():
        box, color = parse_box_option(box_option)
        image = draw_box(image, box, color)
    typer.echo(open_pilot(policy, trust_code=trust_code).ask(image, question))


def _convert_to_json(values: Any) -> Any:
    """Return the array `values` as nested lists. JSON has no infinity or NaN, so those become null."""
    import numpy as np

    if values.dtype.kind != "f":
        return values.tolist()
    # Round in float64, because a rounded float32 prints with spurious digits.
    return np.where(np.isfinite(values), values.astype(float).round(4), np.array(None)).tolist()
