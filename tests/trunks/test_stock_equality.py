"""Compares prompts, pixels, positions and the forward pass with the stock template, processor and model."""

from importlib import resources

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageTextToText, AutoTokenizer, Idefics3Processor

from flyvla.policy.graphs import InstructionGraph
from flyvla.policy.model import PrefixCache
from flyvla.policy.observation import EncodedObservation, Observation, convert_prompt_to_tensors
from flyvla.policy.torch_backend import create_torch_pilot
from flyvla.runtime.decoding import TRUNCATION_MARKER
from flyvla.trunks.base import KvCache
from flyvla.vqa import DialogueTurn, Question

INSTRUCTIONS = [
    "Stop",
    "Fly to the red tower, then turn left and follow the river to the second bridge, " * 2 + "and stop",
]


def build_stock_inputs(source, model, instruction, frames, order, later_messages=()):
    text = [{"type": "text", "text": instruction}]
    images = [{"type": "image"} for _ in frames]
    chat = [{"role": "user", "content": text + images if order == "instruction_first" else images + text}]
    for role, content in zip(("assistant", "user"), later_messages, strict=False):
        chat.append({"role": role, "content": [{"type": "text", "text": content}]})
    frames = [Image.fromarray(frame) for frame in frames]
    if model.config.model_type == "smolvlm":
        image_token_count = (frames[0].width // 64) ** 2
        processor = Idefics3Processor.from_pretrained(source)
        size = {"longest_edge": frames[0].width}
        prompt = processor.apply_chat_template(chat, add_generation_prompt=True)
        processor.image_seq_len = image_token_count
        return processor(
            text=prompt, images=frames, do_image_splitting=False, size=size, max_image_size=size, return_tensors="pt"
        )

    template_name = {"qwen3_vl": "qwen3_vl", "qwen3_5": "qwen3_5_nothink"}[model.config.model_type]
    template = (resources.files("trl") / "chat_templates" / f"{template_name}.jinja").read_text()
    tokenizer = AutoTokenizer.from_pretrained(source)
    prompt = tokenizer.apply_chat_template(chat, chat_template=template, add_generation_prompt=True, tokenize=False)
    pixels = AutoImageProcessor.from_pretrained(source)(frames, do_resize=False, return_tensors="pt")
    image_token_count = int(pixels["image_grid_thw"][0].prod()) // 4
    ids = tokenizer(prompt.replace("<|image_pad|>", "<|image_pad|>" * image_token_count), return_tensors="pt")[
        "input_ids"
    ]
    return {"input_ids": ids, "mm_token_type_ids": (ids == model.config.image_token_id).int(), **pixels}


@pytest.mark.parametrize("order", ["instruction_first", "image_first"])
@torch.no_grad()
def test_padded_batch_and_cached_instruction_match_stock_forward(pretrained_trunk, order, make_policy):
    width, height = (192, 192) if "Smol" in pretrained_trunk else (96, 64)
    policy = make_policy(
        f"trunk.name={pretrained_trunk}",
        f"observation={{image_size: [{width}, {height}], history: 1, order: {order}, max_instruction_tokens: 150}}",
    )
    preprocessor = policy.preprocessor
    frames = np.random.default_rng(0).integers(256, size=(2, 2, height, width, 3), dtype=np.uint8)
    images = torch.from_numpy(frames)
    state = torch.zeros(2, 5)
    instruction_ids = [preprocessor.tokenize_instruction(text) for text in INSTRUCTIONS]

    observation = Observation(
        prompt=convert_prompt_to_tensors(preprocessor.build_prompt(instruction_ids)),
        images=images.flatten(0, 1),
        frames=torch.arange(4).view(2, 2),
        state=state,
    )
    padded = policy(observation)["flow"]

    prompt = convert_prompt_to_tensors(preprocessor.build_prompt(instruction_ids, preprocessor.navigation_length))
    text_embeddings, hidden, *cache = InstructionGraph(policy)(prompt.ids, prompt.positions, prompt.mask)
    prefix = PrefixCache(
        hidden, KvCache(list(zip(cache[::2], cache[1::2], strict=True)), prompt.mask[:, : hidden.shape[1]])
    )
    encoded = EncodedObservation(frames=list(map(policy.trunk.encode_images, images.unbind(1))), state=state)
    cached = policy.compute_contexts(["flow"], prompt, text_embeddings, encoded, prefix)["flow"]

    stock_model = AutoModelForImageTextToText.from_pretrained(pretrained_trunk, dtype=torch.float32)
    # The stock model receives the motion token as the embedding of token id 7.
    stock_model.get_input_embeddings().weight[7] = policy.heads["flow"].queries[0]
    assert not padded.mask[0].all()
    for row, instruction in enumerate(INSTRUCTIONS):
        inputs = dict(build_stock_inputs(pretrained_trunk, stock_model, instruction, frames=frames[row], order=order))
        inputs.pop("attention_mask", None)
        is_image = inputs["input_ids"][0] == stock_model.config.image_token_id
        for key, value in {"input_ids": 7, "mm_token_type_ids": 0}.items():
            if key in inputs:
                inputs[key] = torch.nn.functional.pad(inputs[key], (0, 1), value=value)
        expected = stock_model.model(**inputs).last_hidden_state[0]
        for context in (padded, cached):
            torch.testing.assert_close(context.hidden[row][context.mask[row]], expected, atol=1e-3, rtol=1e-3)
            torch.testing.assert_close(context.image[row], expected[:-1][is_image].chunk(2)[1], atol=1e-3, rtol=1e-3)


@torch.no_grad()
def test_answers_match_stock_template_and_generation(pretrained_trunk, make_policy):
    observation = "observation={image_size: [128, 128], memory: events, max_answer_tokens: 6}"
    policy = make_policy(f"trunk.name={pretrained_trunk}", observation, "heads.language={}")
    frames = np.random.default_rng(0).integers(256, size=(2, 128, 128, 3), dtype=np.uint8)
    questions = [
        Question(frames[0], "What is this?"),
        Question(frames[1], "And then?", [DialogueTurn("Where to?", "left")]),
    ]
    answers = create_torch_pilot(policy).answer_questions(questions)

    stock_model = AutoModelForImageTextToText.from_pretrained(pretrained_trunk, dtype=torch.float32)
    preprocessor = policy.preprocessor
    for question, answer in zip(questions, answers, strict=True):
        messages = [*(text for turn in question.history for text in turn), question.text]
        inputs = dict(
            build_stock_inputs(
                pretrained_trunk,
                stock_model,
                messages[0],
                frames=[question.image],
                order="instruction_first",
                later_messages=messages[1:],
            )
        )
        actual_ids = preprocessor.build_question_prompt(
            [preprocessor.tokenize_dialogue(question.history, question.text)]
        ).ids[0]
        expected_ids = inputs["input_ids"][0].numpy()
        np.testing.assert_array_equal(
            actual_ids, np.where(expected_ids == stock_model.config.image_token_id, 0, expected_ids)
        )
        generated_ids = stock_model.generate(
            **inputs, max_new_tokens=6, do_sample=False, eos_token_id=preprocessor.answer_end_ids
        )
        assert (
            answer.removesuffix(TRUNCATION_MARKER)
            == preprocessor.tokenizer.decode(generated_ids[0, len(expected_ids) :].tolist()).strip()
        )


@pytest.mark.parametrize("turn_count", [1, 3])
def test_qwen3_5_training_dialogues_match_stock_template(qwen3_5, make_policy, turn_count):
    preprocessor = make_policy(f"trunk.name={qwen3_5}").preprocessor
    turns = [DialogueTurn(f"Where is tower {index}?", f"left {index}") for index in range(turn_count)]
    dialogue = preprocessor.tokenize_dialogue(turns)
    chat = [
        {"role": role, "content": text}
        for turn in turns
        for role, text in zip(("user", "assistant"), turn, strict=True)
    ]
    template = (resources.files("trl") / "chat_templates" / "qwen3_5_nothink.jinja").read_text()
    tokenizer = AutoTokenizer.from_pretrained(qwen3_5)
    text = tokenizer.decode(preprocessor.build_question_prompt([dialogue]).ids[0])
    without_image = text.replace("<|endoftext|>", "").replace("<|vision_start|><|vision_end|>", "")
    assert without_image + "\n" == tokenizer.apply_chat_template(chat, chat_template=template, tokenize=False)
    labels = tokenizer.decode(np.compress(dialogue.answer_mask, dialogue.tail))
    assert labels == "".join(f"{turn.answer}<|im_end|>" for turn in turns)
