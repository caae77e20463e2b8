"""A vision-language reranker, which scores whether a text matches a frame by the logits of "yes" and "no"."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from PIL.Image import Image
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from flyvla.errors import require
from flyvla.policy.device import select_precision
from flyvla.policy.model import Policy, PolicyConfig
from flyvla.policy.observation import Observation, move_to_device
from flyvla.runtime.preprocessor import ObservationConfig, TokenizedDialogue
from flyvla.trunks.config import TrunkConfig
from flyvla.trunks.loading import create_trunk
from flyvla.trunks.qwen import Qwen3VlTrunk
from flyvla.waypoints import WaypointConfig

MIN_IMAGE_TOKENS = 4  # as in Qwen3-VL-Reranker's reference code


@dataclass(frozen=True)
class RerankerPrompt:
    """The prompt format of a reranker, and the answers whose first tokens are scored."""

    system_turn: str
    text: str  # formatted with `instruction` and `rationale`
    order: str  # of the text and the image
    yes_words: tuple[str, ...]
    no_words: tuple[str, ...]


# The format that Qwen3-VL-Reranker was trained on. The rationale is the query, and the frame is the document.
QWEN_PROMPT = RerankerPrompt(
    system_turn=(
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and the Instruct "
        'provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    ),
    text=(
        '<Instruct>: A drone was told: "{instruction}" Given its reasoning, retrieve the camera image that matches '
        "the landmarks and the stage of the flight that it describes.<Query>:{rationale}\n<Document>:"
    ),
    order="instruction_first",
    yes_words=("yes",),
    no_words=("no",),
)
# For a chat model that has no reranking format.
CHAT_PROMPT = RerankerPrompt(
    system_turn="",
    text=(
        'A drone that sees this picture was told: "{instruction}" It says: "{rationale}" '
        "Does what it says match the picture and the stage of its flight? Answer yes or no."
    ),
    order="image_first",
    yes_words=("yes", "Yes"),
    no_words=("no", "No"),
)


class Reranker:
    """Scores rationales with the model `name`, on images of at most `image_size` squared pixels.

    `name` is any `trunk.name` except `nano`. The weights stay on the CPU until `move_to` is called.
    """

    def __init__(self, name: str, image_size: int) -> None:
        require(name != "nano", "nano is untrained, and cannot be a reranker. Name a pretrained model.")
        self._config = TrunkConfig(name, frozen=True)
        self._image_size = image_size
        self.trunk, self._tokenizer = create_trunk(self._config, [image_size] * 2, ())
        self._prompt = QWEN_PROMPT if isinstance(self.trunk, Qwen3VlTrunk) else CHAT_PROMPT
        self._policies: dict[tuple[int, int], Policy] = {}  # by image size, with shared weights

    def count_bytes(self, device: str) -> int:
        """Return the size in bytes of the weights after `move_to(device)`."""
        return sum(weight.numel() * _select_dtype(weight, device).itemsize for weight in self.trunk.parameters())

    def move_to(self, device: str) -> None:
        """Move the weights to `device`, in bf16 where it is supported."""
        for parameter in self.trunk.parameters():
            parameter.data = parameter.data.to(_select_dtype(parameter, device))
        self.trunk.to(device)
        self._policies.clear()

    @torch.no_grad()
    def __call__(
        self, images: Sequence[Image], instructions: Sequence[str], rationales: Sequence[str | None]
    ) -> list[float]:
        """Score how well each of `rationales` matches `images` and `instructions`, from 0 to 1. None scores 0."""
        rows_by_size = defaultdict(list)
        for row, rationale in enumerate(rationales):
            if rationale:
                rows_by_size[self._compute_input_size(images[row])].append(row)
        scores: dict[int, float] = {}
        for size, rows in rows_by_size.items():
            texts = [self._prompt.text.format(instruction=instructions[row], rationale=rationales[row]) for row in rows]
            batch_scores = self._score_batch(self._get_policy(size), [images[row] for row in rows], texts)
            scores.update(zip(rows, batch_scores, strict=True))
        return [scores.get(row, 0.0) for row in range(len(images))]

    def _compute_input_size(self, image: Image) -> tuple[int, int]:
        """Return the input width and height. Qwen keeps the aspect ratio, and SmolVLM takes only square tiles."""
        if not isinstance(self.trunk, Qwen3VlTrunk):
            return self._image_size, self._image_size
        token_side = self._image_size // self.trunk.template.rows
        height, width = smart_resize(
            image.height,
            image.width,
            factor=token_side,
            min_pixels=MIN_IMAGE_TOKENS * token_side**2,
            max_pixels=self._image_size**2,
        )
        return width, height

    def _get_policy(self, size: tuple[int, int]) -> Policy:
        if size not in self._policies:
            image_input_config = replace(self.trunk.image_input_config, width=size[0], height=size[1])
            trunk = type(self.trunk)(self.trunk.model, image_input_config)
            trunk.template = replace(trunk.template, opening=self._prompt.system_turn + trunk.template.opening)
            observation = ObservationConfig(list(size), order=self._prompt.order)
            config = PolicyConfig(trunk=self._config, observation=observation, waypoints=WaypointConfig(), heads={})
            self._policies[size] = Policy(config, trunk, self._tokenizer).to(self.trunk.model.device).eval()
        return self._policies[size]

    def _score_batch(self, policy: Policy, images: Sequence[Image], texts: Sequence[str]) -> list[float]:
        """Score images of one input size. A repeated image is encoded once."""
        preprocessor = policy.preprocessor
        output_weights = self.trunk.model.lm_head.weight
        device = output_weights.device
        # `Preprocessor.tokenize_instruction` would collapse the newline that is part of the prompt format.
        encodings = self._tokenizer.encode_batch(list(texts), add_special_tokens=False)
        dialogues = [
            TokenizedDialogue(question=encoding.ids, tail=preprocessor.generation_prefix, answer_mask=[])
            for encoding in encodings
        ]
        prompt = preprocessor.build_question_prompt(dialogues)
        unique_images = {id(image): image for image in images}
        image_indices = [list(unique_images).index(id(image)) for image in images]
        resized_images = [preprocessor.resize_image(image) for image in unique_images.values()]
        observation = Observation.from_questions(prompt, resized_images, image_indices)
        with torch.autocast(device.type, torch.bfloat16, enabled=output_weights.dtype == torch.bfloat16):
            hidden = policy.compute_vqa_context(move_to_device(observation, device)).hidden[:, -1].float()

        def compute_logit(words: Sequence[str]) -> torch.Tensor:
            token_ids = sorted({preprocessor.tokenize_completion(word)[0] for word in words})
            # Elementwise in fp32: under the trainer's autocast, a matmul would round nearby scores to ties.
            return (hidden[:, None] * output_weights[token_ids].float()).sum(2).logsumexp(1)

        return (compute_logit(self._prompt.yes_words) - compute_logit(self._prompt.no_words)).sigmoid().tolist()


def _select_dtype(parameter: torch.Tensor, device: str) -> torch.dtype:
    """Return bf16 for a matrix on a GPU that supports it. Norm weights and biases stay in fp32."""
    return torch.bfloat16 if parameter.ndim > 1 and select_precision("auto", device) == "bf16-mixed" else torch.float32
