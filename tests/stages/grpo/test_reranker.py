"""Compares the reranker with the transformers model, on the messages of Qwen3-VL-Reranker's reference code."""

from importlib import resources

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoTokenizer

from flyvla.stages.grpo.reranker import Reranker

SYSTEM_PROMPT = (
    "Judge whether the Document meets the requirements based on the Query and the Instruct provided. "
    'Note that the answer can only be "yes" or "no".'
)
INSTRUCT = (
    'A drone was told: "Fly to the tower." Given its reasoning, retrieve the camera image that matches '
    "the landmarks and the stage of the flight that it describes."
)
RATIONALES = ["The red tower is far.", "I stop.", None, "The blue globe is near, to the left."]
INSTRUCTIONS = ["Fly to the tower."] * len(RATIONALES)


@pytest.fixture
def images():
    rng = np.random.default_rng(0)
    wide = Image.fromarray(rng.integers(256, size=(90, 240, 3), dtype=np.uint8))
    tall = Image.fromarray(rng.integers(256, size=(96, 64, 3), dtype=np.uint8))
    return [wide, tall, wide, wide]


@torch.no_grad()
def compute_stock_score(directory, image, rationale):
    model = AutoModelForImageTextToText.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    content = [{"type": "text", "text": text} for text in (f"<Instruct>: {INSTRUCT}", "<Query>:", rationale)]
    content += [{"type": "text", "text": "\n<Document>:"}, {"type": "image"}]
    chat = [
        {"role": "system", "content": [{"type": "text", "text": SYSTEM_PROMPT}]},
        {"role": "user", "content": content},
    ]
    template = (resources.files("trl") / "chat_templates" / "qwen3_vl.jinja").read_text()
    prompt = tokenizer.apply_chat_template(chat, chat_template=template, add_generation_prompt=True, tokenize=False)
    size = {"shortest_edge": 4 * 32**2, "longest_edge": 128**2}
    image_inputs = AutoImageProcessor.from_pretrained(directory)([image], size=size, return_tensors="pt")
    padding = "<|image_pad|>" * (int(image_inputs["image_grid_thw"].prod()) // 4)
    ids = tokenizer(prompt.replace("<|image_pad|>", padding), return_tensors="pt")["input_ids"]
    logits = model(input_ids=ids, mm_token_type_ids=(ids == model.config.image_token_id).int(), **image_inputs).logits[
        0, -1
    ]
    return (logits[tokenizer.encode("yes")[0]] - logits[tokenizer.encode("no")[0]]).sigmoid().item()


def test_scores_match_reference_implementation_at_every_aspect_ratio(qwen3_vl, images):
    expected = [
        compute_stock_score(qwen3_vl, image, rationale) if rationale else 0.0
        for image, rationale in zip(images, RATIONALES, strict=True)
    ]
    np.testing.assert_allclose(Reranker(str(qwen3_vl), 128)(images, INSTRUCTIONS, RATIONALES), expected, atol=1e-4)


def test_bf16_weights_halve_memory_and_preserve_scores(qwen3_vl, images, monkeypatch):
    reranker = Reranker(str(qwen3_vl), 128)
    expected = reranker(images, INSTRUCTIONS, RATIONALES)
    fp32_bytes = reranker.count_bytes("cpu")
    monkeypatch.setattr("flyvla.stages.grpo.reranker.select_precision", lambda *_: "bf16-mixed")
    predicted_bytes = reranker.count_bytes("cpu")
    reranker.move_to("cpu")
    assert sum(weight.nbytes for weight in reranker.trunk.parameters()) == predicted_bytes < 0.51 * fp32_bytes
    np.testing.assert_allclose(reranker(images, INSTRUCTIONS, RATIONALES), expected, atol=0.02)


@pytest.mark.cuda
def test_gpu_scores_match_cpu(qwen3_vl, images):
    reranker = Reranker(str(qwen3_vl), 128)
    expected = reranker(images, INSTRUCTIONS, RATIONALES)
    reranker.move_to("cuda")
    np.testing.assert_allclose(reranker(images, INSTRUCTIONS, RATIONALES), expected, atol=0.02)
