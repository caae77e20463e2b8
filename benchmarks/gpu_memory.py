"""Estimates the GPU memory of the papers' recipes with fake tensors, which have shapes but no storage."""

import tempfile
import weakref
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch
import typer
from speed.qwen_configs import build_qwen3_5_config, build_qwen3_vl_config, save_model_files
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForImageTextToText

from flyvla.config.schema import Recipe, load_recipe
from flyvla.datamodules.generation.city import City, CityConfig
from flyvla.head import Chunk, Targets
from flyvla.heads.language import compute_token_losses
from flyvla.policy.model import Policy
from flyvla.policy.observation import Observation, convert_prompt_to_tensors
from flyvla.runtime.history import STATE_SIZE
from flyvla.runtime.preprocessor import TokenizedDialogue
from flyvla.stages.grpo.sampling import GroupSampler
from flyvla.stages.grpo.stage import GrpoConfig
from flyvla.training.gpu_memory import FLOAT_BYTES, GIB, count_optimizer_bytes
from flyvla.training.stage_policies import create_untrained_policy

MODEL_CONFIGS = {"openflyv2": build_qwen3_5_config(), "freefly": build_qwen3_vl_config()}
GPU_COUNT = 8
# FSDP2 holds the current decoder layer and prefetches the next.
GATHERED_LAYER_COUNT = 2
HEADER = (
    "| Recipe and stage | Trainable parameters | Weights | Forward and backward | One GPU, or DDP "
    f"| FSDP on {GPU_COUNT} |\n|---|---|---|---|---|---|"
)


@dataclass(frozen=True)
class MemoryEstimate:
    """The memory per GPU of one stage."""

    trainable_count: int
    weight_bytes: int  # including GRPO's reference policy
    pass_bytes: int  # the peak of a forward and backward pass, including the gradients
    ddp_bytes: int
    fsdp_bytes: int


class MemoryTracker(TorchDispatchMode):
    """Tracks the peak size of the live tensors that were allocated in this mode."""

    def __init__(self) -> None:
        super().__init__()
        self.live_bytes = 0
        self.peak_bytes = 0
        self._known_storages: weakref.WeakSet = weakref.WeakSet()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._known_storages.update(_get_storages((args, kwargs)))
        result = operator(*args, **kwargs or {})
        for storage in _get_storages(result):
            if storage not in self._known_storages:
                self._known_storages.add(storage)
                self._add_bytes(storage.nbytes())
                weakref.finalize(storage, self._add_bytes, -storage.nbytes())
        return result

    def _add_bytes(self, byte_count: int) -> None:
        self.live_bytes += byte_count
        self.peak_bytes = max(self.peak_bytes, self.live_bytes)


class FullMaskMode(TorchFunctionMode):
    """Treats boolean index masks as all true, as they are without padding. Fake tensors have no values to select by."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__getitem__ and isinstance(args[1], Tensor) and args[1].dtype == torch.bool:
            tensor, mask = args
            return tensor.clone(memory_format=torch.contiguous_format).flatten(0, mask.ndim - 1)
        if function is Tensor.masked_scatter:
            tensor, _, source = args
            return source.reshape(tensor.shape)
        return function(*args, **kwargs or {})


def estimate_memory(recipe: Recipe, stage_name: str) -> MemoryEstimate:
    """Run one micro-batch of the stage `stage_name` of `recipe` on fake tensors, and return its memory estimate."""
    fake_mode = FakeTensorMode(allow_non_fake_inputs=True)
    policy = _create_fake_policy(recipe, stage_name, fake_mode)
    config = recipe.stages[stage_name].config
    is_grpo = isinstance(config, GrpoConfig)
    if is_grpo:
        trainable = policy.trunk.get_language_parameters()
    else:
        trainable = [parameter for parameter in policy.parameters() if parameter.requires_grad]
    gradient_bytes = _count_bytes(trainable)
    sampling_bytes = 0
    with fake_mode, MemoryTracker() as tracker, FullMaskMode():
        # Gradients exist during every micro-batch except the first of a step.
        for parameter in trainable:
            parameter.grad = torch.zeros_like(parameter)
        if is_grpo:
            with _autocast():
                sampler, completion_ids = _run_grpo_prompts(policy, config)
                sampling_bytes = tracker.peak_bytes - gradient_bytes
                loss = sampler.compute_log_probs(completion_ids)[0].sum()
            loss.backward()
        else:
            for compute_loss in [_compute_navigation_loss, *([_compute_vqa_loss] if policy.writes_text else [])]:
                with _autocast():
                    loss = compute_loss(policy, config.micro_batch_size)
                loss.backward()

    trainable_count = sum(map(torch.numel, trainable))
    parameter_bytes = _count_bytes(policy.parameters())
    reference_bytes = gradient_bytes if is_grpo else 0
    optimizer_bytes = count_optimizer_bytes(trainable_count, config.optimiser.name)
    # FSDP2 shards everything but GRPO's reference. Sampling and validation gather all weights.
    resident_bytes = (parameter_bytes + gradient_bytes + optimizer_bytes) // GPU_COUNT + reference_bytes
    fsdp_pass_bytes = tracker.peak_bytes - gradient_bytes + _count_gathered_bytes(policy, set(trainable))
    return MemoryEstimate(
        trainable_count=trainable_count,
        weight_bytes=parameter_bytes + reference_bytes,
        pass_bytes=tracker.peak_bytes,
        ddp_bytes=parameter_bytes + reference_bytes + tracker.peak_bytes + optimizer_bytes,
        fsdp_bytes=resident_bytes + max(fsdp_pass_bytes, parameter_bytes + sampling_bytes),
    )


def main() -> None:
    """Print a Markdown table of the estimates in GiB, with and without LoRA."""
    typer.echo(HEADER)
    for recipe_name, model_config in MODEL_CONFIGS.items():
        with tempfile.TemporaryDirectory() as temp_directory:
            trunk = f"trunk={{name: {save_model_files(Path(temp_directory), model_config)}, random_weights: true}}"
            for label, overrides in {"": [], ", LoRA": ["trunk.lora={}"]}.items():
                recipe = load_recipe(recipe_name, [trunk, "data.root=.", *overrides])
                for stage_name in recipe.stages:
                    estimate = estimate_memory(recipe, stage_name)
                    sizes = [estimate.weight_bytes, estimate.pass_bytes, estimate.ddp_bytes, estimate.fsdp_bytes]
                    cells = [
                        f"`{recipe_name}`, `{stage_name}`{label}",
                        f"{estimate.trainable_count / 1e6:,.0f}M",
                        *(f"{size / GIB:.1f}" for size in sizes),
                    ]
                    typer.echo(f"| {' | '.join(cells)} |")


def _get_storages(tree: Any) -> list[torch.UntypedStorage]:
    return [leaf.untyped_storage() for leaf in tree_leaves(tree) if isinstance(leaf, Tensor)]


def _autocast() -> torch.autocast:
    return torch.autocast("cpu", torch.bfloat16, cache_enabled=False)


def _count_bytes(parameters: Iterable[nn.Parameter]) -> int:
    return FLOAT_BYTES * sum(map(torch.numel, parameters))


def _count_gathered_bytes(policy: Policy, trainable: set[nn.Parameter]) -> int:
    """Return the unsharded weights and gradients of a pass: the root unit's, and the largest decoder layers'."""

    def count_unit_bytes(parameters: set[nn.Parameter]) -> int:
        return _count_bytes(parameters) + _count_bytes(parameters & trainable)

    layers = policy.trunk.decoder.layers
    layer_bytes = sorted(count_unit_bytes(set(layer.parameters())) for layer in layers)
    return count_unit_bytes(set(policy.parameters()) - set(layers.parameters())) + sum(
        layer_bytes[-GATHERED_LAYER_COUNT:]
    )


def _build_worst_case_batch(policy: Policy, batch_size: int) -> tuple[Observation, Tensor]:
    """Return an observation and completion ids with all text at its token limit, and no image shared by samples."""
    config = policy.config.observation
    prompt = policy.preprocessor.build_prompt([[0] * config.max_instruction_tokens] * batch_size)
    images_per_sample = 1 + config.past_frames + (config.event_slots + 1 if config.event_slots else 0)
    width, height = config.image_size
    observation = Observation(
        prompt=convert_prompt_to_tensors(prompt),
        images=torch.zeros(batch_size * images_per_sample, height, width, 3, dtype=torch.uint8),
        frames=torch.zeros(batch_size, 1 + config.past_frames, dtype=torch.long),
        state=torch.zeros(batch_size, STATE_SIZE),
        past_actions=torch.zeros(batch_size, config.past_actions, dtype=torch.long),
    )
    return observation, torch.zeros(batch_size, config.max_answer_tokens + 1, dtype=torch.long)


def _compute_navigation_loss(policy: Policy, batch_size: int) -> Tensor:
    horizon = policy.config.waypoints.horizon
    observation, completion_ids = _build_worst_case_batch(policy, batch_size)
    chunk = Chunk(waypoints=torch.zeros(batch_size, horizon, 4), stop=torch.zeros(batch_size, horizon))
    targets = Targets(chunk=chunk, completion_ids=completion_ids)
    contexts = policy(observation, completion_ids=completion_ids)
    return sum(
        loss for name, context in contexts.items() for loss in policy.heads[name].losses(context, targets).values()
    )


def _compute_vqa_loss(policy: Policy, batch_size: int) -> Tensor:
    observation, answer_ids = _build_worst_case_batch(policy, batch_size)
    answer_length = answer_ids.shape[1]
    question = [0] * policy.config.observation.max_instruction_tokens
    dialogue = TokenizedDialogue(question=question, tail=[0] * answer_length, answer_mask=[])
    context = policy.compute_vqa_context(
        Observation(
            prompt=convert_prompt_to_tensors(policy.preprocessor.build_question_prompt([dialogue] * batch_size)),
            images=observation.images[:batch_size],
            frames=observation.frames[:, :1],
            state=observation.state,
        )
    )
    return compute_token_losses(context, context.hidden[:, -answer_length:], answer_ids).sum()


def _run_grpo_prompts(policy: Policy, config: GrpoConfig) -> tuple[GroupSampler, Tensor]:
    """Run what precedes GRPO's loss: the prompts, and the reference pass. Return the sampler and its completions."""
    observation, completion_ids = _build_worst_case_batch(policy, config.micro_batch_size)
    with torch.no_grad():
        encoded = policy.encode_observation(observation)
    sampler = GroupSampler(policy, observation.prompt, encoded, config)
    completion_ids = completion_ids[sampler.prompt_indices]
    with torch.no_grad():
        GroupSampler(policy, observation.prompt, encoded, config).compute_log_probs(completion_ids)
    return sampler, completion_ids


def _create_fake_policy(recipe: Recipe, stage_name: str, fake_mode: FakeTensorMode) -> Policy:
    with patch("flyvla.trunks.loading._create_model", lambda config: _create_fake_model(config, fake_mode)):
        policy = create_untrained_policy(recipe, City(CityConfig()), stage_name=stage_name)
    for module in policy.modules():
        for name, parameter in module.named_parameters(recurse=False):
            module._parameters[name] = (
                parameter if fake_mode.is_our_fake(parameter) else fake_mode.from_tensor(parameter)
            )
    policy.trunk.checkpointing = recipe.machine.activation_checkpointing
    return policy


def _create_fake_model(config: Any, fake_mode: FakeTensorMode) -> Any:
    with torch.device("meta"):
        model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for module in model.modules():
        for name, buffer in module.named_buffers(recurse=False):
            module._buffers[name] = torch.zeros(buffer.shape, dtype=buffer.dtype)
        with fake_mode:
            for name, parameter in module.named_parameters(recurse=False):
                module._parameters[name] = nn.Parameter(torch.empty(parameter.shape))
    model.tie_weights()
    return model


if __name__ == "__main__":
    typer.run(main)
