"""`flyvla eval` and `flyvla score`."""

from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from flyvla.cli.options import EpisodesPath, Overrides, PolicyPath, TrustCode, print_json
from flyvla.distributed import SINGLE_PROCESS, DistributedContext, is_externally_launched

QUICK_OVERRIDES = ("eval.episodes=20", "eval.controls=false", "eval.questions=0")


def evaluate_policy(
    policy: PolicyPath,
    overrides: Overrides = None,
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="The output directory. Default: POLICY-eval.")
    ] = None,
    baseline: Annotated[Path | None, typer.Option(help="A second policy, compared on the same episodes.")] = None,
    quick: Annotated[
        bool, typer.Option("--quick", help="Evaluate 20 episodes per split, without controls or VQA.")
    ] = False,
    devices: Annotated[int, typer.Option(min=1, help="Number of processes, one per GPU. Episodes are sharded.")] = 1,
    trust_code: TrustCode = False,
) -> None:
    """Evaluate a policy and its controls, and write metrics.json, flights.jsonl and report.html. Rerun to resume."""
    from flyvla.config.schema import load_evaluation_config
    from flyvla.evaluation.evaluate import evaluate
    from flyvla.evaluation.reporting.terminal import print_metrics
    from flyvla.loading import open_pilot
    from flyvla.storage.hub import find_policy
    from flyvla.storage.manifest import RECIPE_FILE
    from flyvla.storage.trained_episodes import TrainedEpisodes

    policy_directory = find_policy(policy)
    overrides = [*(QUICK_OVERRIDES if quick else ()), *(overrides or ())]
    data_spec, question_spec, config = load_evaluation_config(policy_directory / RECIPE_FILE, overrides, trust_code)
    output_directory = output_directory or Path(f"{policy.resolve() if policy.exists() else policy.name}-eval")
    with _init_processes(devices) as distributed:
        pilot = open_pilot(policy_directory, head=config.head, flow_steps=config.flow_steps, trust_code=trust_code)
        baseline_pilot = open_pilot(baseline, trust_code=trust_code) if baseline else None
        trained_episodes = TrainedEpisodes.read(policy_directory)
        if baseline:
            trained_episodes |= TrainedEpisodes.read(find_policy(baseline))
        source = data_spec.build()
        metrics = evaluate(
            pilot=pilot,
            source=source,
            config=config,
            output_directory=output_directory,
            title=str(policy),
            questions=question_spec.build(source) if question_spec else None,
            baseline=baseline_pilot,
            distributed=distributed,
            trained_episodes=trained_episodes,
        )
    if distributed.is_global_zero:
        print_metrics(metrics, show_flight_times=config.latency > 0)
        typer.echo(f"Report: {output_directory / 'report.html'}")


def _init_processes(world_size: int) -> AbstractContextManager[DistributedContext]:
    """Start or join a group of `world_size` processes, each of which runs this command line."""
    if world_size == 1 and not is_externally_launched():
        return nullcontext(SINGLE_PROCESS)
    from flyvla.cluster import Cluster
    from flyvla.policy.device import select_device

    return Cluster.detect(world_size).launch(select_device())


def score_trajectory_file(
    episodes_path: EpisodesPath,
    trajectories_path: Annotated[
        Path, typer.Argument(metavar="FLIGHTS", help="A JSON Lines file with the keys id, poses and stopped.")
    ],
    overrides: Overrides = None,
    protocol: Annotated[
        str | None,
        typer.Option(
            help="openflyv2, openfly, freefly, aerialvln or uav_flow. "
            "Default: the protocol that FLIGHTS records, or else the dataset's."
        ),
    ] = None,
) -> None:
    """Score trajectories from any system, and print the metrics as JSON."""
    from flyvla.config.loader import apply_overrides
    from flyvla.datamodules.detect_format import open_source
    from flyvla.evaluation.scoring import score_records
    from flyvla.evaluation.trajectory_files import read_trajectory_records

    records = read_trajectory_records(trajectories_path)
    source, _, config = open_source(episodes_path, overrides or ())
    if "protocol" in (apply_overrides({}, overrides or ()).get("eval") or {}):
        protocol = protocol or config.protocol
    print_json(score_records(source, config, records, protocol))
