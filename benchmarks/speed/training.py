"""Training workers. They run `train` with a callback that ends a round after each optimizer step."""

import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import torch
from lightning import Callback, Trainer
from PIL import Image

from flyvla.config.schema import load_recipe
from flyvla.datamodules.batch import MicroBatch
from flyvla.datamodules.step_batches import StepBatch
from flyvla.head import IGNORE_INDEX
from flyvla.policy.serialization import save_policy
from flyvla.stages.base import ExecutionContext
from flyvla.stages.grpo.sampling import GroupSampler
from flyvla.stages.grpo.stage import GrpoStage
from flyvla.stages.sft import SftStage
from flyvla.training.builder import build_stages
from flyvla.training.module import PolicyModule
from flyvla.training.runner import train

from .flops import create_flop_counter
from .inference import UNREACHABLE_END_IDS
from .stock import build_messages, load_processor
from .timer import RoundTimer


class RoundCallback(Callback):
    """Ends a round after each optimizer step. The recipe instantiates it, so `timer` is a class attribute."""

    timer: RoundTimer

    def on_train_start(self, trainer: Trainer, module: PolicyModule) -> None:
        """End the setup. Then run the first batch without an update as the warmup round, and count its FLOPs."""
        stage = module.stage
        self.timer.end_round()
        start_time = time.perf_counter()
        batch = module.datamodule.transfer_batch_to_device(stage.load_batch(0), module.device, dataloader_idx=0)
        report: dict[str, Any] = {"loading_seconds": time.perf_counter() - start_time}
        with trainer.precision_plugin.forward_context():
            if isinstance(stage, GrpoStage):
                report["log_probs"] = _compute_completion_log_probs(stage, batch.assignments[0].micro_batch)
                module.policy.preprocessor.answer_end_ids = UNREACHABLE_END_IDS
            with create_flop_counter() as counter:
                for assignment in stage.prepare_step(batch):
                    sum(stage.compute_losses(assignment).values()).backward()
        module.policy.zero_grad()
        if isinstance(stage, SftStage) and stage.feature_cache:
            stage.feature_cache.features_by_key.clear()
        self.timer.end_round(flop_count=counter.get_total_flops(), **report)

    def on_train_batch_end(
        self, trainer: Trainer, module: PolicyModule, outputs: Any, batch: StepBatch, batch_idx: int
    ) -> None:
        """End the round. The first also reports the text loss per token, which is trl's normalization."""
        report = {}
        if batch_idx == 0 and "dual/text" in trainer.callback_metrics:
            micro_batches = [assignment.micro_batch for assignment in batch.assignments]
            sample_count = sum(map(len, micro_batches))
            token_count = sum(
                int((micro_batch.targets.completion_ids != IGNORE_INDEX).sum()) for micro_batch in micro_batches
            )
            report["loss"] = float(trainer.callback_metrics["dual/text"]) * sample_count / token_count
        self.timer.end_round(**report)


def time_training(timer: RoundTimer, recipe_name: str, overrides: list[str], work_directory: str) -> None:
    """Train `recipe_name` with `overrides` in a subdirectory of `work_directory`, one optimizer step per round."""
    RoundCallback.timer = timer
    machine = f"machine={{callbacks: {{rounds: {{type: '{__name__}:RoundCallback'}}}}, checkpoint_minutes: 1000}}"
    train(load_recipe(recipe_name, [*overrides, machine]), tempfile.mkdtemp(dir=work_directory))


def save_start_policy(timer: RoundTimer, recipe_name: str, overrides: list[str], work_directory: str) -> None:
    """Save the initial SFT policy of `recipe_name` with `overrides` to `work_directory`, as GRPO's `start` policy."""
    recipe = load_recipe(recipe_name, [*overrides, "stages={sft: {held_out: null}, grpo: null}"])
    _, module = build_stages(recipe).pop()
    save_policy(module.policy, Path(work_directory, "start"), recipe.to_yaml())
    timer.end_round()


def save_baseline_inputs(timer: RoundTimer, recipe_name: str, overrides: list[str], work_directory: str) -> None:
    """Save the trunk and the training samples of `recipe_name` with `overrides` to `work_directory`, for trl.

    The samples are in flyvla's order. The first batch occurs twice, because it is also the warmup round.
    """
    recipe = load_recipe(recipe_name, overrides)
    _, module = build_stages(recipe).pop()
    stage = module.stage
    stage.setup(ExecutionContext(device="cpu"))
    stage.setup_training()
    dataset = stage.batches.datasets.navigation
    processor = load_processor(recipe)
    tokenizer = module.policy.preprocessor.tokenizer
    micro_batches = (
        assignment.micro_batch for step in (0, *range(stage.steps)) for assignment in stage.load_batch(step).assignments
    )
    samples = []
    for micro_batch in micro_batches:
        observation = micro_batch.observation
        for sample_index, image_indices, completion_ids in zip(
            micro_batch.indices, observation.frames, micro_batch.targets.completion_ids, strict=True
        ):
            instruction = dataset.get_frame_reference(sample_index).episode.instruction
            messages = build_messages(instruction, len(image_indices))
            unpadded_ids = completion_ids[completion_ids != IGNORE_INDEX].tolist()
            samples.append(
                {
                    "instruction": instruction,
                    "prompt": processor.apply_chat_template(messages, add_generation_prompt=True),
                    "completion": tokenizer.decode(unpadded_ids, skip_special_tokens=False),
                    "images": [Image.fromarray(image.numpy()) for image in observation.images[image_indices]],
                }
            )
    datasets.Dataset.from_list(samples).save_to_disk(Path(work_directory, "samples"))
    module.policy.trunk.merge_lora()
    module.policy.trunk.model.save_pretrained(Path(work_directory, "model"))
    timer.end_round(step_count=stage.steps)


@torch.no_grad()
def _compute_completion_log_probs(stage: GrpoStage, micro_batch: MicroBatch) -> list[float]:
    """Return the token log-probabilities of the ground-truth completion of the first prompt in `micro_batch`."""
    encoded = stage.policy.encode_observation(micro_batch.observation)
    sampler = GroupSampler(stage.policy, micro_batch.observation.prompt, encoded, stage.config)
    completion_ids = micro_batch.targets.completion_ids[sampler.prompt_indices]
    log_probs, _ = sampler.compute_log_probs(completion_ids)
    return log_probs[0, completion_ids[0] != IGNORE_INDEX].tolist()
