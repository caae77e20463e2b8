"""The LightningModule: a policy that is trained with the objective of one stage."""

from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning import LightningModule
from lightning.pytorch.strategies import DDPStrategy, ModelParallelStrategy
from lightning.pytorch.trainer.states import TrainerFn
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
from torch.optim import Optimizer

from flyvla.config.loader import Tree
from flyvla.config.redaction import redact_recipe
from flyvla.config.schema import Recipe, parse_recipe
from flyvla.config.stored_recipe import format_recipe
from flyvla.datamodules.step_batches import Assignment, StepBatch
from flyvla.distributed import DistributedContext
from flyvla.errors import UserError, require
from flyvla.policy.model import Policy
from flyvla.policy.serialization import create_policy, describe_policy, save_policy
from flyvla.policy.sharding import ShardedModel
from flyvla.stages.base import ExecutionContext, Stage
from flyvla.stages.optimizer import MuonAdamW
from flyvla.storage.trained_episodes import TrainedEpisodes
from flyvla.training.best_weights import BestWeights
from flyvla.training.checkpoint_format import CHECKPOINT_KEY, index_optimizer_state, name_optimizer_state
from flyvla.training.datamodule import PolicyDataModule, resolve_stage_name
from flyvla.training.gradients import clip_gradients
from flyvla.training.stage_policies import RunProgress, StagePolicy, create_stage_policies, get_stage_seed
from flyvla.training.trainer_settings import configure_trainer, count_training_steps, is_logging_step
from flyvla.training.training_data import TrainingData
from flyvla.training.validator import Validator


class PolicyModule(LightningModule):
    """Trains a policy with the objective of one recipe stage. Create it with `from_recipe` or `load_from_checkpoint`.

    Args:
        recipe: Every setting of the recipe, as `Recipe.to_tree` returns them.
        stage_name: The stage of `recipe` to train.
        stage_policy: The policy and its origin. It is None only while `load_from_checkpoint` runs.
    """

    policy: Policy
    stage: Stage
    datamodule: PolicyDataModule

    def __init__(self, recipe: Tree, stage_name: str, stage_policy: StagePolicy | None = None) -> None:
        super().__init__()
        # The recipe may hold secrets, so `on_fit_start` logs a redacted copy instead.
        self.save_hyperparameters("recipe", "stage_name", logger=False)
        self.stage_name = stage_name
        self.best_weights = BestWeights()
        self.trained_episodes = stage_policy.trained_episodes if stage_policy else TrainedEpisodes()
        self._uninitialized_policy = stage_policy
        self._sharded_model: ShardedModel | None = None
        self._frozen_names: set[str] = set()
        if stage_policy:
            self.policy = stage_policy.policy

    @classmethod
    def from_recipe(cls, recipe: Recipe, stage: str | None = None) -> "PolicyModule":
        """Return the module of `stage` in `recipe`, by default the first. It continues the recipe's `start` policy."""
        stage_name = resolve_stage_name(recipe, stage)
        stage_policies = create_stage_policies(TrainingData(recipe), [stage_name], RunProgress())
        return cls(recipe.to_tree(), stage_name, stage_policies[stage_name])

    @cached_property
    def recipe(self) -> Recipe:
        """The parsed recipe. It is parsed on first use, so a checkpoint loads on a machine without its data."""
        return parse_recipe(self.hparams["recipe"])

    def save_policy(self, directory: str | Path, finished: bool = True, keep_user_files: bool = False) -> None:
        """Write the policy to `directory`, for `flyvla eval`, `export` and `start`. Every rank must call it.

        `finished=False` marks it as from an unfinished run. With `keep_user_files`, other files in `directory` stay.
        """
        require(
            self._uninitialized_policy is None,
            "The policy has no normalization statistics yet. Call Trainer.fit before save_policy.",
        )
        distributed = DistributedContext.from_process_group()
        state_dict = None
        if self._sharded_model:
            options = StateDictOptions(full_state_dict=True, cpu_offload=True)
            state_dict = get_model_state_dict(self.policy, options=options)
        if distributed.is_global_zero:
            save_policy(
                policy=self.policy,
                directory=Path(directory),
                recipe=format_recipe(self.hparams["recipe"]),
                trained_episodes=self.trained_episodes,
                finished=finished,
                keep_user_files=keep_user_files,
                state_dict=state_dict,  # type: ignore[arg-type]
            )
        distributed.wait_for_ranks()

    def attach_datamodule(self, datamodule: object) -> None:
        """Build the stage on the data of `datamodule`, which checks the recipe against them."""
        if not isinstance(datamodule, PolicyDataModule):
            raise UserError("A PolicyModule needs a PolicyDataModule. Pass PolicyDataModule.from_recipe(recipe).")
        stage_spec = datamodule.data.recipe.stages[datamodule.stage_name]
        require(
            (datamodule.stage_name, stage_spec) == (self.stage_name, self.recipe.stages[self.stage_name]),
            f"The module is for the stage {self.stage_name}, and the data module is for {datamodule.stage_name}. "
            "Both need the same `stage` argument and the same settings of that stage.",
        )
        self.datamodule = datamodule
        self.stage = datamodule.prepare_stage(self.policy)

    def initialize_policy(self) -> None:
        """Inherit the previous stage's weights and fit the statistics, unless that is done."""
        if self._uninitialized_policy:
            self._uninitialized_policy.initialize(self.stage)
            self._uninitialized_policy = None
            self.policy.train()

    def get_trained_parameters(self) -> dict[str, nn.Parameter]:
        """Return the parameters that the stage trains, by their names in this module."""
        names = {parameter: name for name, parameter in self.named_parameters()}
        return {names[parameter]: parameter for parameter in self.stage.get_parameters()}

    def prepare_data(self) -> None:
        """Generate the data and their statistics on one rank per node, so that the others find them in the cache."""
        self.attach_datamodule(self.trainer.datamodule)  # type: ignore[attr-defined]
        self.initialize_policy()

    def setup(self, stage: str) -> None:
        """Prepare the objective on every rank. For `stage="fit"`, freeze the parameters that it does not train."""
        configure_trainer(self.trainer)
        self.prepare_data()
        self._seed = get_stage_seed(self.recipe, self.stage_name)
        self.policy.trunk.checkpointing = self.recipe.machine.activation_checkpointing
        execution = ExecutionContext(
            device=self.trainer.strategy.root_device.type,
            distributed=DistributedContext.from_process_group(),
            is_sharded=isinstance(self.trainer.strategy, ModelParallelStrategy),
            gather_weights=self._gather_weights,
        )
        require(
            execution.is_sharded or not self._sharded_model,
            "This module was sharded by FSDP2. For another strategy, call save_policy and set `start` to the result.",
        )
        self.stage.setup(execution)
        if stage != TrainerFn.FITTING:
            return
        self.policy.train()
        self.best_weights = BestWeights()
        self.trained_episodes |= self.datamodule.data.record_episodes()
        trained_parameters = self.get_trained_parameters()
        for name, parameter in self.named_parameters():
            if parameter.requires_grad and name not in trained_parameters:
                self._frozen_names.add(name)
                parameter.requires_grad_(False)
        with self._gather_weights():
            self.stage.setup_training()

    def teardown(self, stage: str) -> None:
        """Unfreeze what `setup` froze, and free the objective's memory."""
        self.stage.teardown()
        while self._frozen_names:
            self.get_parameter(self._frozen_names.pop()).requires_grad_(True)

    def configure_model(self) -> None:
        """Under `ModelParallelStrategy`, shard the parameters over all ranks with FSDP2."""
        if self.device_mesh is not None and self.stage.execution.is_sharded and not self._sharded_model:
            execution = self.stage.execution
            self._sharded_model = ShardedModel(self, self.policy.trunk, execution.distributed, execution.device)

    def configure_optimizers(self) -> Any:
        """Return the stage's optimizer, and a schedule that `on_train_start` fits to the Trainer's step count."""
        config = self.stage.optimizer_config
        self._trained_parameters = self.stage.get_parameters()
        groups = config.group_parameters(self.policy, self._trained_parameters)
        optimizer = MuonAdamW(groups, self.stage.execution.distributed)
        self._step_count = self.stage.steps
        self._scheduler = torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda step: config.compute_lr_factor(step, self._step_count)
        )
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": self._scheduler, "interval": "step"}}

    def on_fit_start(self) -> None:
        """Log the recipe as hyperparameters, without secrets and absolute paths."""
        for logger in self.loggers if self.trainer.enable_autolog_hparams else ():
            logger.log_hyperparams({"stage_name": self.stage_name, **redact_recipe(self.hparams["recipe"])})

    def on_train_start(self) -> None:
        """Apply the recipe's learning rates, which override those of a checkpoint, at the current step."""
        config = self.stage.optimizer_config
        self._step_count = count_training_steps(self.trainer, self.stage.steps)
        groups = self._scheduler.optimizer.param_groups
        self._scheduler.base_lrs = [config.get_peak_lr(group["is_trunk"]) for group in groups]
        for group, peak_lr in zip(groups, self._scheduler.base_lrs, strict=True):
            group["lr"] = peak_lr * config.compute_lr_factor(self._scheduler.last_epoch, self._step_count)

    def forward(self, assignment: Assignment) -> Tensor:
        """Return the training loss of `assignment`, scaled so that gradient averaging gives the batch's loss."""
        if self._sharded_model:
            self._sharded_model.track_gradients()
        self._seed_generators(self._batch_index, assignment.index)
        losses = self.stage.compute_losses(assignment)
        total_loss = torch.stack(list(losses.values())).sum()
        if assignment.is_padding:
            return 0 * total_loss
        for name, loss in {"loss": total_loss, **losses}.items():
            self._loss_sums[name] = self._loss_sums.get(name, 0.0) + loss.detach()
        return self.trainer.world_size * total_loss

    def on_train_batch_start(self, batch: StepBatch, batch_idx: int) -> None:
        """Accumulate the gradients of all micro-batches of `batch` but the last, under DDP's `no_sync`."""
        self._batch_index = batch.index
        self._loss_sums: dict[str, Tensor] = {}
        *leading_assignments, self._last_assignment = self.stage.prepare_step(batch)
        strategy = self.trainer.strategy
        assert strategy.model
        with strategy.block_backward_sync() if isinstance(strategy, DDPStrategy) else nullcontext():
            for assignment in leading_assignments:
                with strategy.precision_plugin.train_step_context():
                    loss = strategy.model(assignment)
                strategy.backward(loss / self.trainer.accumulate_grad_batches, optimizer=None)

    def training_step(self, batch: StepBatch, batch_idx: int) -> Tensor:
        """Return the loss of the last micro-batch, whose backward pass overlaps the gradient reduction."""
        loss = self(self._last_assignment)
        if is_logging_step(self.trainer):
            losses = self.stage.execution.distributed.all_reduce_sums(self._loss_sums)
            self.log("loss", losses.pop("loss"), prog_bar=True)
            self.log_dict(losses | self.stage.compute_metrics())
        return loss

    def configure_gradient_clipping(
        self, optimizer: Optimizer, gradient_clip_val: float | None = None, gradient_clip_algorithm: str | None = None
    ) -> None:
        """Clip by the Trainer's `gradient_clip_val` and algorithm if it has one, or else by the recipe's norm."""
        if self._sharded_model:
            self._sharded_model.finalize_gradients()
        if gradient_clip_val is None:
            gradient_clip_val = self.stage.optimizer_config.max_grad_norm
            gradient_clip_algorithm = "norm"
        norm = clip_gradients(self._trained_parameters, gradient_clip_val, by_value=gradient_clip_algorithm == "value")
        require(
            norm.isfinite(),
            f"The gradient is not finite at step {self.global_step}. The last checkpoint is kept. "
            "Run the same command with a lower learning rate: the stage's optimiser.lr, and trunk_lr if it is set.",
        )
        if is_logging_step(self.trainer):
            self.log_dict({"grad_norm": norm, "lr": max(group["lr"] for group in optimizer.param_groups)})

    def optimizer_step(
        self, epoch: int, batch_idx: int, optimizer: Any, optimizer_closure: Callable[[], Any] | None = None
    ) -> None:
        """Step `optimizer`, and then clear the gradients."""
        optimizer.step(closure=optimizer_closure)
        optimizer.zero_grad()
        self.policy.trained_steps += 1

    def optimizer_zero_grad(self, epoch: int, batch_idx: int, optimizer: Optimizer) -> None:
        """Do nothing: Lightning calls this before the last backward pass, when gradients have been accumulated."""

    def on_train_end(self) -> None:
        """Restore the best weights, if the stage's `held_out.keep_best` is set."""
        self.best_weights.restore(self.get_trained_parameters())

    def on_validation_epoch_start(self) -> None:
        """Gather the weights, since rollouts and sampling make different numbers of passes on each rank."""
        assert self.datamodule.validation
        self._validator = Validator(self.stage, self.datamodule.validation)
        self._validation_stack = ExitStack()
        self._validation_stack.enter_context(self._gather_weights())

    def validation_step(self, batch: StepBatch, batch_idx: int) -> None:
        """Add the metrics of `batch`, with the same noise in every validation run."""
        for assignment in batch.assignments:
            self._seed_generators(assignment.index)
            self._validator.update(assignment.micro_batch)

    def on_validation_epoch_end(self) -> None:
        """Run the closed-loop episodes, log all metrics, and keep the weights if they are the best so far."""
        with self._validation_stack:
            metrics = self._validator.compute_sample_metrics()
            if self.trainer.sanity_checking and self.trainer.num_sanity_val_steps != float("inf"):
                return
            metrics |= self._validator.compute_rollout_metrics()
            monitor = self.stage.validation_config and self.stage.validation_config.keep_best
            if monitor and self.trainer.state.fn == TrainerFn.FITTING:
                self.best_weights.update(monitor, metrics, self.global_step, self.get_trained_parameters())
                if monitor == "val/sr":
                    metrics["held_out/best_sr"] = self.best_weights.score[0]
        for name, value in metrics.items():
            self.log(name, value, prog_bar=name in ("val/loss", "val/sr"), sync_dist=True, reduce_fx="max")

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Add what recreates the policy and resumes the stage to `checkpoint`."""
        is_resumable = "optimizer_states" in checkpoint and bool(self.trainer.optimizers)
        checkpoint[CHECKPOINT_KEY] = {
            "policy": describe_policy(self.policy),
            "trained_episodes": sorted(self.trained_episodes.digests),
            "trained_episodes_complete": self.trained_episodes.complete,
            "stage": self.stage.state_dict() if is_resumable else {},
            "best_weights": dict(vars(self.best_weights)) if is_resumable else {},
        }
        if is_resumable and not self._sharded_model:
            name_optimizer_state(checkpoint, self._list_optimized_names())

    def on_load_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        """Recreate the policy for `load_from_checkpoint`, or restore the stage's state for a Trainer."""
        require(CHECKPOINT_KEY in checkpoint, "The checkpoint was not written by this version's PolicyModule.")
        state = checkpoint[CHECKPOINT_KEY]
        self.trained_episodes |= TrainedEpisodes(
            frozenset(state["trained_episodes"]), state["trained_episodes_complete"]
        )
        if self._trainer is None:
            self.policy = create_policy(state["policy"], trust_code=True)
            return
        self.policy.trained_steps = state["policy"]["trained_steps"]
        if self.trainer.state.fn == TrainerFn.FITTING:
            self.stage.load_state_dict(state["stage"])
            self.best_weights = BestWeights(**state["best_weights"])
            if not self._sharded_model:
                index_optimizer_state(checkpoint, self._list_optimized_names())

    def _list_optimized_names(self) -> list[list[str]]:
        """Return the parameter names of each optimizer group."""
        names = {parameter: name for name, parameter in self.get_trained_parameters().items()}
        groups = self.stage.optimizer_config.group_parameters(self.policy, names)
        return [[names[parameter] for parameter in group["params"]] for group in groups]

    def _gather_weights(self) -> AbstractContextManager[None]:
        return self._sharded_model.gather_weights() if self._sharded_model else nullcontext()

    def _seed_generators(self, *indices: int) -> None:
        """Make the noise depend only on `indices`, so that neither resuming nor the world size changes it."""
        seed = int(np.random.SeedSequence([self._seed, *indices]).generate_state(1)[0])
        # `torch.manual_seed` records a stack trace for each device type that is not in use.
        (torch.default_generator.manual_seed if self.device.type == "cpu" else torch.manual_seed)(seed)
