"""`flyvla export` and `flyvla save-trunk`."""

from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from flyvla.cli.options import FlowSteps, HeadName, PolicyDirectory, TrustCode


class Precision(str, Enum):
    """The values of `flyvla export --precision`."""

    fp32 = "fp32"
    fp16 = "fp16"
    bf16 = "bf16"
    int8 = "int8"


def export_policy(
    policy: PolicyDirectory,
    output_directory: Annotated[Path, typer.Option("--out", help="The bundle directory.")],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Overrides that locate int8 calibration data: data.root=..."),
    ] = None,
    precision: Annotated[Precision, typer.Option(help="The precision of the weights.")] = Precision.fp32,
    tolerance: Annotated[
        float | None, typer.Option(help="Tolerance of the parity check, in meters. The default depends on --precision.")
    ] = None,
    use_training_frames: Annotated[
        bool,
        typer.Option("--own-frames", help="Check parity on a training episode, and store its frames in the bundle."),
    ] = False,
    head: HeadName = None,
    flow_steps: FlowSteps = None,
    trust_code: TrustCode = False,
) -> None:
    """Export a policy as an ONNX bundle. The bundle is written only if it passes a parity check against the policy."""
    from flyvla.export.bundle import ExportConfig, export_bundle

    config = ExportConfig(
        precision=precision.value,
        tolerance=tolerance,
        use_training_frames=use_training_frames,
        overrides=overrides or (),
    )
    result = export_bundle(
        policy, output_directory, head=head, flow_steps=flow_steps, trust_code=trust_code, config=config
    )
    typer.echo(f"Bundle: {output_directory} ({precision.value}, maximum parity error {1000 * result.error:.3f} mm)")


def export_trunk(
    policy: PolicyDirectory,
    output_directory: Annotated[Path, typer.Option("--out", help="A new output directory.")],
    trust_code: TrustCode = False,
) -> None:
    """Save a policy's vision-language trunk in the transformers format, with any LoRA weights merged."""
    from flyvla.export.trunk import save_trunk

    save_trunk(policy, output_directory, trust_code)
    typer.echo(f"Trunk: {output_directory}")
