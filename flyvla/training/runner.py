"""Runs the stages of a recipe in order, and resumes each where it was interrupted."""

import shutil
from contextlib import ExitStack, suppress
from pathlib import Path

from lightning.pytorch.callbacks import Checkpoint, ProgressBar
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger

from flyvla.cluster import Cluster
from flyvla.config.schema import Recipe
from flyvla.config.start_policy import read_policy_cameras
from flyvla.console import console
from flyvla.distributed import DistributedContext
from flyvla.errors import UserError
from flyvla.policy.device import select_device
from flyvla.storage.hub import find_policy
from flyvla.storage.manifest import POLICY
from flyvla.training.builder import StageQueue, build_stages
from flyvla.training.callbacks import StageProgressBar, TimedCheckpoint, ValidationSchedule
from flyvla.training.checkpoint_conversion import convert_checkpoint
from flyvla.training.gpu_memory import require_gpu_memory
from flyvla.training.module import PolicyModule
from flyvla.training.run_directory import RunDirectory
from flyvla.training.stage_policies import RunProgress
from flyvla.training.trainer import create_user_extensions, detect_cluster, fit_stage, format_stage_header


def train(recipe: Recipe, output_directory: str | Path) -> Path:
    """Train the stages of `recipe` that `output_directory` lacks, and return the policy directory.

    With several local processes, Lightning's launcher starts each further one by rerunning the command line.
    """
    run = RunDirectory.open(Path(output_directory), recipe)
    if not run.unfinished_stages:
        return _verify_finished_run(run)

    machine = run.recipe.machine
    create_user_extensions(machine)  # Reports a wrong import path before the data are prepared.
    cluster = detect_cluster(machine)
    is_sharded = machine.strategy == "fsdp" and cluster.world_size > 1
    with cluster.launch(select_device(machine.accelerator)) as distributed, ExitStack() as stack:
        with distributed.rank_zero_first():
            stage_queue = _build_remaining_stages(run, run.finished_stages)
            require_gpu_memory(stage_queue.modules, machine, cluster.world_size)
            record = run.verify_inputs(stage_queue.data_fingerprint, _find_start_policy(run.recipe))
            if distributed.is_global_zero:
                stack.enter_context(run.acquire_lock(record))
        while stage_queue.modules:
            with distributed.rank_zero_first():
                _, module = stage_queue.pop()
            checkpoint = _prepare_checkpoint(run, module, distributed, is_sharded)
            _train_stage(run, module, cluster, checkpoint)
            if is_sharded and stage_queue.modules:
                # FSDP2 cannot be undone, so the next stage loads the policy that this one saved.
                module.to("meta")
                stage_queue = _build_remaining_stages(run, run.finished_stages)
    return run.policy_directory


def _verify_finished_run(run: RunDirectory) -> Path:
    """Return the policy of a finished run, if training now would use the same inputs."""
    *earlier_stages, last_stage = run.recipe.stages
    last_directory = run.get_stage_directory(last_stage)
    stage_queue = build_stages(run.recipe, _read_progress(run, len(earlier_stages), last_directory))
    record = run.verify_inputs(stage_queue.data_fingerprint, _find_start_policy(run.recipe))
    if run.changes:
        with run.acquire_lock(record):
            pass
    console.print(f"{run.path} has finished training.")
    if not POLICY.is_format_directory(run.policy_directory):
        with POLICY.write_atomically(run.policy_directory, keep_user_files=True) as temp_directory:
            shutil.copytree(last_directory, temp_directory, dirs_exist_ok=True)
    return run.policy_directory


def _build_remaining_stages(run: RunDirectory, finished_stages: list[str]) -> StageQueue:
    directory = run.get_stage_directory(finished_stages[-1]) if finished_stages else None
    return build_stages(run.recipe, _read_progress(run, len(finished_stages), directory))


def _read_progress(run: RunDirectory, finished_stage_count: int, policy_directory: Path | None) -> RunProgress:
    if not POLICY.is_format_directory(run.policy_directory):
        return RunProgress(finished_stage_count, policy_directory)
    return RunProgress(
        finished_stage_count=finished_stage_count,
        policy_directory=policy_directory,
        cameras=read_policy_cameras(run.policy_directory),
        trunk_description=POLICY.read_index(run.policy_directory)["architecture"],
    )


def _find_start_policy(recipe: Recipe) -> Path | None:
    """Once the first stage has finished, the run no longer needs its start policy to exist."""
    with suppress(UserError):
        return find_policy(recipe.start) if recipe.start else None
    return None


def _prepare_checkpoint(
    run: RunDirectory, module: PolicyModule, distributed: DistributedContext, is_sharded: bool
) -> Path | None:
    checkpoint = None
    if distributed.is_global_zero and (source := run.find_checkpoint(module.stage_name)):
        checkpoint = convert_checkpoint(source, run.get_checkpoint_path(module.stage_name), module, is_sharded)
    return distributed.all_gather(checkpoint)[0]


def _train_stage(run: RunDirectory, module: PolicyModule, cluster: Cluster, checkpoint: Path | None) -> None:
    machine = run.recipe.machine
    name = module.stage_name
    step_count = module.stage.steps
    header = format_stage_header(module, machine, cluster.world_size)
    console.print(f"{header}, resumed from its checkpoint." if checkpoint else f"{header}.")

    validation_config = module.stage.validation_config if module.datamodule.validation else None
    validation_schedule = ValidationSchedule(step_count, validation_config.times if validation_config else 0)
    timed_checkpoint = TimedCheckpoint(run, module, validation_schedule)
    user_loggers, user_callbacks = create_user_extensions(machine)
    callbacks = [validation_schedule, *user_callbacks, timed_checkpoint]
    if not any(isinstance(callback, ProgressBar) for callback in user_callbacks):
        callbacks.append(StageProgressBar(name, step_count))
    # Each attempt logs to a new version, so that none overwrites another's metrics.
    csv_logger = CSVLogger(run.log_directory, name)
    tensorboard_logger = TensorBoardLogger(run.log_directory, name, csv_logger.version, default_hp_metric=False)
    is_continued = run.recipe.start or module.policy.trained_steps
    fit_stage(
        module,
        machine,
        cluster=cluster,
        checkpoint=checkpoint,
        default_root_dir=run.log_directory,
        logger=[csv_logger, tensorboard_logger, *user_loggers],
        log_every_n_steps=min(10, 1 + step_count // 200),
        callbacks=callbacks,
        limit_val_batches=1.0 if validation_config else 0,
        val_check_interval=step_count,
        # An inherited policy is validated in full before the first step, as the baseline that the stage must beat.
        num_sanity_val_steps=-1 if is_continued and not checkpoint else 0,
        enable_checkpointing=any(isinstance(callback, Checkpoint) for callback in user_callbacks),
        enable_progress_bar=True,
    )
    if module.best_weights.weights:
        step = module.best_weights.step
        console.print(f"Stage {name} keeps its best weights" + ("." if step is None else f", from step {step:,}."))
    module.save_policy(run.policy_directory, finished=name == list(run.recipe.stages)[-1], keep_user_files=True)
    # The stage's directory is written last, because it marks the stage as finished.
    module.save_policy(run.get_stage_directory(name))
    if module.stage.execution.distributed.is_global_zero:
        run.remove_checkpoints(name)
    timed_checkpoint.exit_if_signaled()
