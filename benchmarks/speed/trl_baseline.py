"""trl's trainers with the recipe's settings, and with their slow defaults disabled."""

from pathlib import Path
from typing import Any

import datasets
import peft
import torch
import trl
from transformers import AutoModelForImageTextToText, TrainerCallback

from flyvla.config.schema import Recipe, load_recipe
from flyvla.policy.device import select_device

from .stock import build_messages, load_processor
from .timer import RoundTimer

DECODER_PROJECTION_PATTERN = r".*\.(text_model|language_model)\..*proj.*"


class RoundCallback(TrainerCallback):
    """Ends a round of `timer` after each optimizer step, and reports the first loss."""

    def __init__(self, timer: RoundTimer) -> None:
        self.timer = timer

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        if "loss" in logs:
            self.timer.end_round(**({"loss": logs["loss"]} if state.global_step == 1 else {}))


def time_sft(timer: RoundTimer, recipe_name: str, overrides: list[str], work_directory: str) -> None:
    """Run `SFTTrainer` on the model and samples in `work_directory`, configured as `recipe_name` with `overrides`."""
    recipe = load_recipe(recipe_name, overrides)
    stage_config = recipe.stages["sft"].config
    trainer_arguments = _load_trainer_arguments(recipe, work_directory)
    config = trl.SFTConfig(
        **_get_common_settings(stage_config, work_directory),
        per_device_train_batch_size=stage_config.micro_batch_size,
        max_length=None,
        train_sampling_strategy="sequential",
    )
    trainer = trl.SFTTrainer(args=config, callbacks=[RoundCallback(timer)], **trainer_arguments)
    timer.end_round()
    trainer.train()


def time_grpo(timer: RoundTimer, recipe_name: str, overrides: list[str], work_directory: str) -> None:
    """Run `GRPOTrainer` on the model and samples in `work_directory`, configured as `recipe_name` with `overrides`."""
    recipe = load_recipe(recipe_name, overrides)
    stage_config = recipe.stages["grpo"].config
    trainer_arguments = _load_trainer_arguments(recipe, work_directory)
    model = trainer_arguments["model"]
    samples = trainer_arguments["train_dataset"]
    # As in flyvla, only the language model is trained.
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(("model.visual", "model.vision_model", "model.connector")))
    log_probs = _compute_completion_log_probs(
        model, processor=trainer_arguments["processing_class"], sample=samples[0], temperature=stage_config.temperature
    )
    frame_count = recipe.observation.history + 1
    trainer_arguments["train_dataset"] = datasets.Dataset.from_list(
        [
            {"prompt": build_messages(sample["instruction"], frame_count), "images": sample["images"]}
            for sample in samples
        ]
    )
    completion_length = recipe.observation.max_answer_tokens + 1
    config = trl.GRPOConfig(
        **_get_common_settings(stage_config, work_directory),
        per_device_train_batch_size=stage_config.micro_batch_size * stage_config.group_size,
        temperature=stage_config.temperature,
        top_p=stage_config.top_p,
        top_k=stage_config.top_k,
        beta=stage_config.beta,
        num_generations=stage_config.group_size,
        max_completion_length=completion_length,
        generation_kwargs={"min_new_tokens": completion_length, "use_cache": True},
        loss_type="grpo",
        shuffle_dataset=False,
    )
    trainer = trl.GRPOTrainer(
        reward_funcs=_compute_length_rewards, args=config, callbacks=[RoundCallback(timer)], **trainer_arguments
    )
    timer.end_round(log_probs=log_probs)
    trainer.train()


def _compute_length_rewards(completions: list[Any], **_: Any) -> list[float]:
    return [float(len(messages[0]["content"])) for messages in completions]


@torch.no_grad()
def _compute_completion_log_probs(
    model: Any, processor: Any, sample: dict[str, Any], temperature: float
) -> list[float]:
    inputs = processor(text=[sample["prompt"] + sample["completion"]], images=[sample["images"]], return_tensors="pt")
    token_count = len(processor.tokenizer.encode(sample["completion"], add_special_tokens=False))
    logits = model(**inputs, logits_to_keep=token_count + 1).logits[0, :-1] / temperature
    return logits.log_softmax(-1).gather(1, inputs["input_ids"][0, -token_count:, None])[:, 0].tolist()


def _load_trainer_arguments(recipe: Recipe, work_directory: str) -> dict[str, Any]:
    lora = recipe.trunk.lora
    peft_config = lora and peft.LoraConfig(
        r=lora.rank, lora_alpha=lora.alpha, target_modules=DECODER_PROJECTION_PATTERN
    )
    return {
        "model": AutoModelForImageTextToText.from_pretrained(Path(work_directory, "model"), dtype=torch.float32),
        "processing_class": load_processor(recipe),
        "train_dataset": datasets.load_from_disk(Path(work_directory, "samples")),
        "peft_config": peft_config,
    }


def _get_common_settings(stage_config: Any, work_directory: str) -> dict[str, Any]:
    has_gpu = select_device() == "cuda"
    return {
        "output_dir": str(Path(work_directory, "trl")),
        "gradient_accumulation_steps": stage_config.batch_size // stage_config.micro_batch_size,
        "num_train_epochs": 1,
        "learning_rate": stage_config.optimiser.lr,
        "optim": "adamw_torch_fused",
        # trl enables it by default, which adds a third to the step time.
        "gradient_checkpointing": False,
        "bf16": has_gpu,
        "use_cpu": not has_gpu,
        "dataloader_num_workers": 4 if has_gpu else 0,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
    }
