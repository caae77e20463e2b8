import json

import numpy as np
import pytest

from flyvla.config.schema import load_recipe
from flyvla.datamodules.vqa.tokenization import tokenize_conversation
from flyvla.policy.serialization import load_policy, save_policy
from flyvla.storage.manifest import POLICY
from flyvla.training.builder import build_stages
from flyvla.training.stage_policies import RunProgress
from flyvla.vqa import DialogueTurn, parse_box


@pytest.fixture
def conversation(v2_overrides):
    recipe = load_recipe("openflyv2-nano", v2_overrides)
    questions = recipe.questions.build(recipe.data.build())
    return next(conversation for conversation in questions.sample("unseen", 1, 0) if conversation.task == "grounding")


def measure_box(conversation):
    """Return the bounds of the landmark's pixels, in fractions of the image size."""
    subject = conversation.subject
    mask = np.asarray(subject.episode.frames.landmark_ids[subject.frame_index]) == subject.landmark_indices[0] + 1
    rows, columns = np.nonzero(mask)
    return np.array([columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]) / (2 * mask.shape[::-1])


def decode_training_box(conversation, policy):
    dialogue = tokenize_conversation(conversation, policy.preprocessor)
    return parse_box(policy.preprocessor.tokenizer.decode(np.compress(dialogue.answer_mask, dialogue.tail).tolist()))


@pytest.mark.parametrize(("family", "scale"), [("nano", 100), ("qwen3_vl", 1000), ("qwen3_5", 1000)])
def test_training_boxes_use_trunk_scale(family, scale, conversation, make_policy, request, tmp_path):
    name = family if family == "nano" else request.getfixturevalue(family)
    save_policy(make_policy(f"trunk.name={name}"), tmp_path / "policy", "{}")
    box = decode_training_box(conversation, load_policy(tmp_path / "policy"))
    np.testing.assert_allclose(box, scale * measure_box(conversation), atol=1.001)


def test_policy_or_run_without_stored_template_uses_legacy_template(
    conversation, qwen3_5, make_policy, small_overrides, tmp_path
):
    directory = tmp_path / "policy"
    save_policy(make_policy(f"trunk.name={qwen3_5}"), directory, "{}")
    index = json.loads((directory / POLICY.index_file).read_text())
    del index["architecture"]["template"]
    (directory / POLICY.index_file).unlink()
    POLICY.write_manifest(directory, {**index, "format_version": 1})
    recipe = load_recipe("demo", [*small_overrides, f"trunk.name={qwen3_5}"])
    resumed_stages = build_stages(recipe, RunProgress(trunk_description=index["architecture"]))
    save_policy(load_policy(directory), tmp_path / "saved", "{}")

    for policy in (load_policy(directory), load_policy(tmp_path / "saved"), resumed_stages.modules["sft"].policy):
        np.testing.assert_allclose(
            decode_training_box(conversation, policy), 100 * measure_box(conversation), atol=1.001
        )
        preprocessor = policy.preprocessor
        ids = preprocessor.build_question_prompt(
            [preprocessor.tokenize_dialogue([DialogueTurn("Where?", "left")], "Why?")]
        ).ids[0]
        assert preprocessor.tokenizer.decode(ids.tolist(), skip_special_tokens=False).count("<think>") == 2


@pytest.mark.usefixtures("limit_rollout_steps")
def test_evaluation_references_use_policy_scale(conversation, v2_overrides, qwen3_vl, make_policy, run_cli, tmp_path):
    recipe = load_recipe("openflyv2-nano", v2_overrides)
    policy = make_policy(f"trunk.name={qwen3_vl}", "heads.language={}", "observation.max_answer_tokens=24")
    save_policy(policy, tmp_path / "policy", recipe.to_yaml())
    overrides = ["eval.episodes=1", "eval.questions=1", "eval.splits=[unseen]", "eval.controls=false", "eval.seed=0"]
    run_cli("eval", tmp_path / "policy", *overrides, "--out", tmp_path / "eval")
    records = map(json.loads, (tmp_path / "eval" / "answers.jsonl").read_text().splitlines())
    (reference,) = (record["reference"] for record in records if record["task"] == "grounding")
    np.testing.assert_allclose(parse_box(reference), 1000 * measure_box(conversation), atol=0.501)
