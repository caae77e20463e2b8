"""The transformers baseline: the same policy, run with the stock processors, forward passes and `generate`."""

import copy
from collections.abc import Mapping
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers import (
    AutoConfig,
    AutoImageProcessor,
    AutoTokenizer,
    Idefics3Processor,
    ProcessorMixin,
    Qwen3VLProcessor,
)

from flyvla.camera import fit_image
from flyvla.config.schema import Recipe
from flyvla.head import Context
from flyvla.policy.device import select_device
from flyvla.policy.graphs import InstructionGraph, StepGraph, VisionGraph
from flyvla.policy.model import Policy, PolicyConfig
from flyvla.policy.serialization import load_policy
from flyvla.policy.torch_backend import TorchBackend, create_torch_pilot
from flyvla.runtime.history import ObservationHistory
from flyvla.runtime.preprocessor import TokenizedPrompt
from flyvla.trunks.base import DecoderInput
from flyvla.trunks.loading import PRETRAINED

from .inference import load_trajectory, time_pilot
from .timer import RoundTimer


class QwenProcessor(Qwen3VLProcessor):
    """Qwen's processor without the video processor, which requires torchvision."""

    def __init__(self, image_processor: Any, tokenizer: Any, chat_template: str) -> None:
        vocabulary = tokenizer.get_vocab()
        self.image_token = "<|image_pad|>"
        self.video_token = "<|video_pad|>"
        self.vision_start_token = "<|vision_start|>"
        self.vision_end_token = "<|vision_end|>"
        self.image_token_id = vocabulary.get(self.image_token, -1)
        self.video_token_id = vocabulary.get(self.video_token, -1)
        self.vision_start_token_id = vocabulary.get(self.vision_start_token, -1)
        self.vision_end_token_id = vocabulary.get(self.vision_end_token, -1)
        ProcessorMixin.__init__(self, image_processor, tokenizer, chat_template=chat_template)


def load_processor(config: PolicyConfig | Recipe) -> Any:
    """Return the processor of `config.trunk`, with resizing and tiling disabled. SmolVLM2's default makes 17 tiles."""
    source = PRETRAINED.get(config.trunk.name, config.trunk.name)
    model_type = AutoConfig.from_pretrained(source).model_type
    if model_type == "smolvlm":
        image_width, _ = config.observation.image_size
        size = {"longest_edge": image_width}
        image_processor = AutoImageProcessor.from_pretrained(
            source, do_image_splitting=False, do_resize=False, size=size, max_image_size=size
        )
        default_processor = Idefics3Processor.from_pretrained(source)
        return Idefics3Processor(
            image_processor,
            default_processor.tokenizer,
            image_seq_len=(image_width // 64) ** 2,
            chat_template=default_processor.chat_template,
        )
    template_name = {"qwen3_vl": "qwen3_vl.jinja", "qwen3_5": "qwen3_5_nothink.jinja"}[model_type]
    template = (resources.files("trl") / "chat_templates" / template_name).read_text()
    return QwenProcessor(AutoImageProcessor.from_pretrained(source), AutoTokenizer.from_pretrained(source), template)


def build_messages(instruction: str, frame_count: int) -> list[dict[str, Any]]:
    """Return a chat with one user turn: `instruction`, then `frame_count` image placeholders."""
    content = [{"type": "text", "text": instruction}, *({"type": "image"} for _ in range(frame_count))]
    return [{"role": "user", "content": content}]


def load_inference_policy(policy_directory: str) -> Policy:
    """Load `policy_directory` with LoRA merged. On a GPU the trunk is in bf16, as its model card recommends."""
    policy = load_policy(policy_directory).to(select_device())
    # A saved policy has no absolute paths. The trunk directory, which holds the stock processors, is its sibling.
    if policy.config.trunk.name.startswith("./"):
        policy.config.trunk.name = str(Path(policy_directory).parent / policy.config.trunk.name)
    policy.trunk.merge_lora()
    policy.trunk.model.to(torch.bfloat16 if select_device() == "cuda" else torch.float32)
    return policy


class StockVisionGraph(VisionGraph):
    """Encodes a frame with the stock image processor and vision tower."""

    def __init__(self, policy: Policy) -> None:
        super().__init__(policy)
        self.image_processor = AutoImageProcessor.from_pretrained(policy.config.trunk.name)

    def compute(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        model = self.policy.trunk.model
        pixels = self.image_processor(list(inputs["pixels"].numpy()), return_tensors="pt").to(model.device)
        return (model.model.get_image_features(**pixels).pooler_output[0][None, None].float(),)


class StockInstructionGraph(InstructionGraph):
    """Embeds the prompt's text without running the decoder."""

    def compute(self, inputs: Mapping[str, Tensor]) -> tuple[Tensor, ...]:
        embeddings = self.policy.trunk.embed(inputs["ids"]).float()
        return embeddings, embeddings[:, :1].repeat(1, self.policy.config.observation.events.tokens, 1)


class StockStepGraph(StepGraph):
    """Runs the stock decoder without padding. The memory and heads are flyvla's, so each event is encoded once."""

    use_prefix_cache = False
    prefix_output: Any = None

    def compute_context(self, inputs: Mapping[str, Tensor]) -> Context:
        policy = self.policy
        prompt = self.get_prompt(inputs)
        encoded = self.build_observation(inputs)
        queries = policy.heads[self.head].queries[None]
        decoder_input = policy.build_decoder_input(prompt, inputs["text"], encoded).append_text(queries)
        start = int(prompt.mask[0].int().argmax())
        if self.use_prefix_cache:
            if self.prefix_output is None:
                self.prefix_output = self._run_decoder(decoder_input[start : self.cached_length], use_cache=True)
            cache = copy.deepcopy(self.prefix_output.cache)
            suffix_output = self._run_decoder(decoder_input[self.cached_length :], cache=cache)
            hidden = torch.cat([self.prefix_output.last_hidden_state, suffix_output.last_hidden_state], dim=1).float()
        else:
            hidden = self._run_decoder(decoder_input[start:], use_cache=False).last_hidden_state.float()
        unpadded_prompt = TokenizedPrompt(
            ids=prompt.ids[:, start:],
            mask=prompt.mask[:, start:],
            positions=prompt.positions[:, start:],
            slots=prompt.slots[:, start:],
            current=prompt.current - start,
        )
        return policy.build_context(unpadded_prompt, encoded, hidden=hidden[:, :-1], query_states=hidden[:, -1:])

    def _run_decoder(self, decoder_input: DecoderInput, **options: Any) -> Any:
        decoder = self.policy.trunk.decoder
        return decoder(
            inputs_embeds=decoder_input.embeddings[:, 0].to(decoder.dtype),
            position_ids=decoder_input.positions.permute(2, 0, 1),
            **options,
        )


class StockBackend(TorchBackend):
    """The PyTorch backend, with stock instruction, vision and step graphs."""

    def __init__(self, policy: Policy, head: str) -> None:
        super().__init__(policy, head)
        instruction_graph = StockInstructionGraph(policy)
        instruction_graph.output_names = ["text", "no_event"]
        step_graph = StockStepGraph(policy, head)
        prefix_names = {"hidden", *step_graph.cache_names}
        step_graph.input_names = [name for name in step_graph.input_names if name not in prefix_names]
        self.graphs |= {"instruction": instruction_graph, "vision": StockVisionGraph(policy), "step": step_graph}

    def upload(self, array: Any) -> Tensor:
        # The image processor runs on the CPU.
        return torch.from_numpy(array) if array.dtype == "uint8" else super().upload(array)


@torch.inference_mode()
def time_step(timer: RoundTimer, policy_directory: str, use_prefix_cache: bool, **inputs: Any) -> None:
    """Time `policy_directory` on the stock backend. With `use_prefix_cache`, the instruction is decoded once."""
    pilot = create_torch_pilot(load_inference_policy(policy_directory), backend=StockBackend)
    pilot.backend.graphs["step"].use_prefix_cache = use_prefix_cache
    time_pilot(timer, pilot, **inputs)


@torch.inference_mode()
def time_generate(timer: RoundTimer, policy_directory: str, **inputs: Any) -> None:
    """Generate one completion per round with the trunk of `policy_directory`. The waypoint head is not run."""
    policy = load_inference_policy(policy_directory)
    model = policy.trunk.model
    model.generation_config.eos_token_id = None
    processor = load_processor(policy.config)
    preprocessor = policy.preprocessor
    config = preprocessor.config
    instruction, observations = load_trajectory(preprocessor, **inputs)
    prompt = processor.apply_chat_template(build_messages(instruction, config.history + 1), add_generation_prompt=True)
    timer.end_round()
    history = None
    for frame, pose in observations:
        image = fit_image(Image.fromarray(frame), camera=None, views=policy.cameras, size=config.image_size)
        history = history or ObservationHistory(config, pose, image)
        history.observe(pose, image)
        batch = processor(text=[prompt], images=[history.frames], return_tensors="pt").to(model.device, model.dtype)
        token_ids = model.generate(**batch, max_new_tokens=config.max_answer_tokens, do_sample=False, use_cache=True)
        completion_ids = token_ids[0, batch["input_ids"].shape[1] :].tolist()
        timer.end_round(completion=preprocessor.tokenizer.decode(completion_ids).strip())
