"""The callbacks of `flyvla train`: validation schedule, checkpoints and progress bar."""

import signal
import threading
import time
from typing import Any

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.callbacks import TQDMProgressBar
from lightning.pytorch.callbacks.progress.tqdm_progress import Tqdm

from flyvla.console import console
from flyvla.training.module import PolicyModule
from flyvla.training.run_directory import RunDirectory
from flyvla.training.slurm import REQUEUE_REQUESTED, requeue_job

PROGRESS_UPDATES_IN_LOG_FILE = 20
# Not 0, after which a script would continue with a partly trained policy.
TERMINATED_STATUS = 128 + signal.SIGTERM


class ValidationSchedule(Callback):
    """Validates `run_count` times at even intervals of `step_count` steps, the last time after the last step.

    `val_check_interval` cannot do that unless `run_count` divides `step_count`.
    """

    def __init__(self, step_count: int, run_count: int) -> None:
        self._step_count = step_count
        self._run_count = run_count

    def is_due(self, step: int) -> bool:
        """Return whether validation follows when `step` optimizer steps are complete."""
        return step > 0 and step * self._run_count % self._step_count < self._run_count

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Tell a resumed `trainer` whether its checkpoint was saved after validation."""
        self._set_interval(trainer)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        """Make `trainer` validate next, if that is due."""
        self._set_interval(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Print the main metrics. Lightning does not log those of the initial validation, so log them here."""
        metrics = {name: float(value) for name, value in trainer.callback_metrics.items()}
        main_names = [name for name in metrics if name in ("val/loss", "val/sr") or name.startswith("held_out/")]
        summary = ", ".join(f"{name} {metrics[name]:.3f}" for name in main_names)
        console.print(f"Validation at step {trainer.global_step:,}: {summary}")
        for logger in trainer.loggers if trainer.sanity_checking else ():
            logger.log_metrics(metrics, step=0)

    def _set_interval(self, trainer: Trainer) -> None:
        trainer.val_check_batch = 1 if self.is_due(trainer.global_step) else self._step_count + 1


class TimedCheckpoint(Callback):
    """Saves a checkpoint and the latest policy of `module` to `run` periodically, and when a signal arrives."""

    def __init__(self, run: RunDirectory, module: PolicyModule, validation_schedule: ValidationSchedule) -> None:
        self._run = run
        self._module = module
        self._validation_schedule = validation_schedule
        self._last_save_time = time.monotonic()
        self._is_terminated = False

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Defer SIGTERM to the end of a step. Lightning's handler would start a collective in the middle of one."""
        if threading.current_thread() is threading.main_thread():
            signal.signal(signal.SIGTERM, self._record_termination)

    def on_train_batch_end(self, trainer: Trainer, *_: Any) -> None:
        """Save if that is due, unless validation follows: a run that resumed from here would skip it."""
        if not self._validation_schedule.is_due(trainer.global_step):
            self._save_if_due(trainer)

    def on_validation_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        """Save if that is due."""
        if not trainer.sanity_checking:
            self._save_if_due(trainer)

    def exit_if_signaled(self) -> None:
        """Handle a signal that arrived during the stage's last step, after which no checkpoint is saved."""
        is_terminated, is_requeued = self._module.stage.execution.distributed.all_reduce_any(
            self._is_terminated, REQUEUE_REQUESTED.is_set() and bool(self._run.unfinished_stages)
        )
        if is_terminated or is_requeued:
            self._exit(is_requeued)

    def _record_termination(self, signal_number: int, frame: object) -> None:
        self._is_terminated = True

    def _save_if_due(self, trainer: Trainer) -> None:
        # From a checkpoint of the last step, Lightning would not run `on_train_end`. The policy is saved next anyway.
        if trainer.global_step == trainer.max_steps or trainer.should_stop:
            return
        is_due, is_terminated, is_requeued = self._module.stage.execution.distributed.all_reduce_any(
            time.monotonic() - self._last_save_time >= 60 * self._run.recipe.machine.checkpoint_minutes,
            self._is_terminated,
            REQUEUE_REQUESTED.is_set(),
        )
        if is_due or is_terminated or is_requeued:
            self._save(trainer)
        if is_terminated or is_requeued:
            self._exit(is_requeued)

    def _save(self, trainer: Trainer) -> None:
        stage_name = self._module.stage_name
        path = self._run.get_checkpoint_path(stage_name, self._module.stage.execution.is_sharded)
        trainer.save_checkpoint(path, weights_only=False)
        if trainer.is_global_zero:
            self._run.remove_checkpoints(stage_name, keep=path)
            for logger in trainer.loggers:
                logger.save()
        self._module.save_policy(self._run.policy_directory, finished=False, keep_user_files=True)
        self._last_save_time = time.monotonic()

    def _exit(self, is_requeued: bool) -> None:
        if not self._module.stage.execution.distributed.is_global_zero:
            # Lightning's launcher kills rank 0 with SIGKILL when another rank exits with a nonzero status.
            raise SystemExit(0)
        if is_requeued:
            console.print("Received SIGUSR1. The run is saved, and the SLURM job is being requeued.")
            requeue_job()
        raise SystemExit(TERMINATED_STATUS)


class StageProgressBar(TQDMProgressBar):
    """Shows `stage_name` instead of the epoch, since the stage's `step_count` steps are one Lightning epoch."""

    def __init__(self, stage_name: str, step_count: int) -> None:
        super().__init__(refresh_rate=1 if console.is_terminal else 1 + step_count // PROGRESS_UPDATES_IN_LOG_FILE)
        self._stage_name = stage_name

    def on_train_start(self, *_: Any) -> None:
        """Set up the bar. Steps from before an interruption do not count toward its rate."""
        super().on_train_start()
        self.train_progress_bar.set_description(self._stage_name, refresh=False)
        self.train_progress_bar.reset(self.total_train_batches)
        self.train_progress_bar.initial = self.trainer.global_step
        self.train_progress_bar.n = self.trainer.global_step

    def on_train_epoch_start(self, trainer: Trainer, *_: Any) -> None:
        """Do nothing: Lightning skips this hook on resuming, so `on_train_start` sets up the bar."""

    def init_sanity_tqdm(self) -> Any:
        """Return a hidden bar, as for validation."""
        return self.init_validation_tqdm()

    def init_validation_tqdm(self) -> Any:
        """Return a hidden bar. `ValidationSchedule` prints one line for each validation run."""
        return Tqdm(disable=True)

    def get_metrics(self, trainer: Trainer, pl_module: LightningModule) -> dict[str, Any]:
        """Return the metrics for the bar, without the logger's version number."""
        return dict(trainer.progress_bar_metrics)
