import json

import pytest
import torch
from PIL import Image

from flyvla.config.schema import load_recipe
from flyvla.datamodules.dataset import NavigationDataset
from flyvla.datamodules.step_batches import StepBatch, TrainingDatasets
from flyvla.datamodules.vqa.city import CityQuestionsConfig, CityQuestionSource
from flyvla.datamodules.vqa.dataset import VqaDataset
from flyvla.head import IGNORE_INDEX, VqaTargets
from flyvla.loading import open_pilot
from flyvla.training.builder import build_stages
from flyvla.training.runner import train


@pytest.mark.parametrize(("batch_size", "vqa_fraction"), [(1, 0.25), (8, 0.3), (4, 0)])
def test_vqa_fraction_holds_at_any_batch_size(v2_overrides, batch_size, vqa_fraction):
    settings = f"stages.history={{steps: 20, batch_size: {batch_size}, question_share: {vqa_fraction}}}"
    _, module = build_stages(load_recipe("openflyv2-nano", [*v2_overrides, "stages.memory=null", settings])).pop()
    batches = [
        [assignment.micro_batch for assignment in module.stage.load_batch(step).assignments] for step in range(20)
    ]
    assert {sum(map(len, batch)) for batch in batches} == {batch_size}
    vqa_count = sum(
        len(micro_batch) for batch in batches for micro_batch in batch if isinstance(micro_batch.targets, VqaTargets)
    )
    assert vqa_count == 20 * batch_size * vqa_fraction


def test_logits_are_computed_only_for_answer_tokens(v2_overrides):
    _, module = build_stages(load_recipe("openflyv2-nano", v2_overrides)).pop()
    stage = module.stage
    logit_shapes = []
    lm_head = module.policy.trunk.model.lm_head
    lm_head.register_forward_hook(lambda _, __, logits: logit_shapes.append(logits.shape[:-1]))
    (assignment,) = stage.prepare_step(StepBatch(0, stage.load_batch(0).assignments[-1:]))
    stage.compute_losses(assignment)

    labels = assignment.micro_batch.targets.labels
    label_mask = labels != IGNORE_INDEX
    assert logit_shapes == [(label_mask.sum(),)] and label_mask.sum() < label_mask.numel() / 3
    assert torch.equal(labels[label_mask], assignment.micro_batch.observation.prompt.ids.roll(-1, 1)[label_mask])


def test_gradient_accumulation_does_not_change_gradients(small_overrides, make_policy, monkeypatch):
    # Every sample gets the same source noise, for any micro-batch size.
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    policy = make_policy(
        "heads.flow.source_share=1",
        "observation={max_instruction_tokens: 200, memory: events}",
        "heads={language: {}, flow: {prior: motion}, grounding: {answers: true}}",
    )
    city = load_recipe("demo", small_overrides).data.build()
    datasets = TrainingDatasets(
        NavigationDataset.from_policy(city.read("train"), policy),
        VqaDataset(CityQuestionSource(CityQuestionsConfig(), city), policy.preprocessor, with_grounding_labels=True),
    )

    def compute_gradients(micro_batch_size):
        settings = f"stages.sft={{micro_batch_size: {micro_batch_size}, question_share: 0.5}}"
        stage = load_recipe("demo", [*small_overrides, settings]).stages["sft"].build(policy, datasets, 0)
        policy.zero_grad()
        for assignment in stage.prepare_step(stage.load_batch(0)):
            sum(stage.compute_losses(assignment).values()).backward()
        return {name: parameter.grad for name, parameter in policy.named_parameters()}

    torch.testing.assert_close(compute_gradients(3), compute_gradients(8), atol=1e-4, rtol=1e-3)


def test_policy_learns_and_answers_user_conversations(small_overrides, run_cli, tmp_path):
    records = []
    for color, mood in {"red": "warm", "blue": "cool and calm"}.items():
        Image.new("RGB", (32, 32), color).save(tmp_path / f"{color}.png")
        turns = zip(["human", "gpt"] * 2, ["<image> Which colour?", color, "How does it feel?", mood], strict=True)
        conversation = [{"from": role, "value": text} for role, text in turns]
        records.append({"image": f"{color}.png", "conversations": conversation})
    (tmp_path / "pairs.json").write_text(json.dumps(records))
    questions = f"questions={{source: files, splits: {{train: {tmp_path}/pairs.json, unseen: {tmp_path}/pairs.json}}}}"
    settings = "stages.sft={steps: 40, batch_size: 3, question_share: 0.7}"
    policy = train(load_recipe("demo", [*small_overrides, "heads.language={}", questions, settings]), tmp_path / "run")

    ask_arguments = ["ask", policy, "--image", tmp_path / "red.png"]
    assert run_cli(*ask_arguments, "Which colour?", "--box", "Cyan=9,9,20,20") == "red\n"
    assert open_pilot(policy).ask(Image.open(tmp_path / "blue.png"), "Which colour?") == "blue"
    run_cli("eval", policy, "eval={episodes: 1, controls: false}", "--out", tmp_path / "eval")
    scores = json.loads((tmp_path / "eval" / "metrics.json").read_text())["unseen"]["questions"]["other"]
    assert (scores["questions"], scores["accuracy"]) == (4, 100)
    for box in ("cyan=9,9,2,20", "cyan=9,9,20,200", "sian=9,9,20,20", "9,9,20,20"):
        assert box in run_cli(*ask_arguments, "Which?", "--box", box, status=2)
