import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch

from flyvla.actions import ACTIONS, MOVES
from flyvla.config.evaluation import EvalConfig
from flyvla.config.schema import load_recipe
from flyvla.datamodules.dataset import NavigationDataset
from flyvla.datamodules.mirroring import GENERATED_WORDS
from flyvla.datamodules.reasoning.labels import ReasoningLabeler
from flyvla.evaluation.evaluate import evaluate
from flyvla.head import IGNORE_INDEX, Chunk, Context, HeadShape, Targets
from flyvla.heads.dual import DualHead, DualHeadConfig
from flyvla.loading import open_pilot
from flyvla.policy.serialization import load_policy
from flyvla.policy.torch_backend import create_torch_pilot
from flyvla.runtime import pilot as pilot_module
from flyvla.training.runner import train


@pytest.fixture(scope="module")
def city(freefly_overrides):
    return load_recipe("freefly-nano", freefly_overrides).data.build()


def build_dataset(policy, city):
    labeler = ReasoningLabeler(policy.config.waypoints, relabel=2, thinking=True)
    return NavigationDataset(city.read("train"), policy.preprocessor, policy.config.waypoints, labeler=labeler)


def test_losses_match_the_paper_and_the_optimal_weight_is_the_inverse_error():
    head = DualHead(DualHeadConfig(width=8), HeadShape(width=16, state_size=5, horizon=3))
    hidden = torch.randn(2, 7, 16)
    context = Context(
        hidden=hidden,
        mask=None,
        image=None,
        queries=hidden[:, 4:],
        state=None,
        compute_logits=lambda states: states,
        completion_hidden=hidden[:, :4],
    )
    chunk = Chunk(torch.randn(2, 3, 4), torch.zeros(2, 3))
    completion_ids = torch.tensor([[1, 2, 3, 4], [5, 6, -100, -100]])
    error = (head.predict(context, None).waypoints - chunk.waypoints).abs().sum()
    head.log_scale.data = (error / 2).detach().log()
    losses = head.losses(context, Targets(chunk, completion_ids=completion_ids))
    sum(losses.values()).backward()
    expected = torch.nn.functional.cross_entropy(hidden[:, :4].mT, completion_ids, reduction="sum")
    torch.testing.assert_close(
        [losses["text"], losses["waypoints"], head.log_scale.grad], [expected, torch.tensor(2.0), torch.tensor(0.0)]
    )


def test_action_displacements_are_the_medians_of_the_data():
    head = DualHead(DualHeadConfig(), HeadShape(width=16, state_size=5, horizon=1))
    steps = [[5, 0, 0, 0], [4, 1, 0, 0.2], [4, 1, 0, 0.3], [4, 2, 0, 0.9]]
    head.fit([Chunk(torch.tensor(steps)[:, None], torch.zeros(4, 1))])
    expected = {**MOVES, "straight": steps[0], "turn left": steps[2]}
    np.testing.assert_allclose(head.reasoning.moves, list(expected.values()), atol=1e-6)


@pytest.mark.parametrize(("action_length", "expected_length"), [(3, 7), (0.5, 0.5)])
def test_displacements_are_inherited_only_at_the_same_action_scale(make_policy, action_length, expected_length):
    previous = make_policy("heads.dual={}")
    previous.heads["dual"].moves[ACTIONS.index("straight"), 0] = 7
    policy = make_policy("heads.dual={}", f"waypoints.action_length={action_length}")
    policy.inherit_weights(previous)
    assert policy.reasoning.moves[ACTIONS.index("straight")][0] == expected_length


@torch.no_grad()
def test_only_the_dual_head_attends_to_the_completion(make_policy, city):
    policy = make_policy("heads.dual={}", "observation.past_actions=3")
    batch = build_dataset(policy, city).build_batch([(0, False), (9, False)])
    contexts = policy(batch.observation, completion_ids=batch.targets.completion_ids)
    swapped_contexts = policy(batch.observation, completion_ids=batch.targets.completion_ids.flip(0))
    assert torch.equal(contexts["flow"].hidden, swapped_contexts["flow"].hidden)
    assert not torch.allclose(contexts["dual"].queries, swapped_contexts["dual"].queries)


def test_mirroring_swaps_left_and_right_in_the_completion_and_the_past_actions(make_policy, city):
    policy = make_policy("heads.dual={}", "observation.past_actions=3")
    dataset = build_dataset(policy, city)
    decode = policy.preprocessor.tokenizer.decode
    changed_count = 0
    for index in range(40):
        original = dataset.sample(index)
        mirrored = dataset.sample(index, mirrored=True)
        assert decode(mirrored.completion_ids) == GENERATED_WORDS.apply(decode(original.completion_ids))
        assert mirrored.past_actions == [{2: 3, 3: 2}.get(action, action) for action in original.past_actions]
        changed_count += mirrored.past_actions != original.past_actions
    assert changed_count


@torch.no_grad()
def test_inference_matches_the_training_pass_on_the_generated_completion(freefly_policy, city):
    policy = load_policy(freefly_policy)
    pilot = create_torch_pilot(policy)
    dataset = build_dataset(policy, city)
    episode = city.read("train")[0]
    frames = episode.frames
    mission = pilot.start(episode.instruction)

    def run_training_pass(batch, completion_ids):
        context = policy(batch.observation, completion_ids=completion_ids)["dual"]
        greedy_ids = policy.trunk.compute_logits(context.completion_hidden).argmax(-1)
        return policy.heads["dual"].predict(context, None).waypoints[0], greedy_ids

    # The number of frames where the expert's completion would give other waypoints.
    differing_count = 0
    for index, traveled_poses in enumerate(np.split(episode.poses, frames.steps + 1)[:-1]):
        plan = pilot.step(mission, frames.images[index], frames.poses[index], flown=traveled_poses)
        batch = dataset.build_batch([(index, False)])
        generated_ids = torch.tensor([policy.preprocessor.tokenize_completion(plan.reply.text)])
        waypoints, greedy_ids = run_training_pass(batch, generated_ids)
        np.testing.assert_allclose(plan.waypoints, waypoints, atol=1e-4)
        assert torch.equal(greedy_ids, generated_ids) and IGNORE_INDEX not in generated_ids
        teacher_forced_waypoints, _ = run_training_pass(batch, batch.targets.completion_ids)
        differing_count += not np.allclose(plan.waypoints, teacher_forced_waypoints, atol=1e-4)
    assert differing_count


def test_unparseable_completion_holds_position_and_is_counted(freefly_policy, city, tmp_path, monkeypatch):
    parse = pilot_module.parse_completion
    junk = "</script><b>'junk'</b>"
    monkeypatch.setattr(pilot_module, "parse_completion", lambda _, *rest: parse(junk, *rest))
    config = EvalConfig(["val"], episodes=2, protocol="freefly", controls=False)
    # Holding position at the goal does not count as a stop.
    episodes = [replace(episode, start=episode.stop) for episode in city.sample("val", 1, 0)]
    monkeypatch.setattr(city, "sample", lambda *_: episodes)
    heads = evaluate(open_pilot(freefly_policy), city, config, tmp_path, "junk")["val"]["heads"]
    for head, file in {"waypoint": "flights.jsonl", "language": "flights-language.jsonl"}.items():
        assert (heads[head]["outcomes"], heads[head]["osr"]) == ({"unparseable reply": 1}, 100)
        assert heads[head]["replies"] == {"count": 3, "unparseable": 3, "well_formed": 0}
        assert heads[head]["actions"]["original"]["accuracy"] == 0
        trajectory = json.loads((tmp_path / file).read_text())
        assert trajectory["unparseable"] and not trajectory["stopped"] and not np.ptp(trajectory["poses"], axis=0).any()
    assert "junk\\u0027" in (page := (tmp_path / "report.html").read_text()) and junk not in page


def test_evaluation_reports_both_heads(run_cli, freefly_policy, limit_rollout_steps, tmp_path):
    printed = run_cli("eval", freefly_policy, "eval.episodes=2", "--out", tmp_path)
    metrics = json.loads((tmp_path / "metrics.json").read_text())["unseen"]
    assert list(metrics["heads"]) == ["waypoint", "language"] and metrics["ne"] == metrics["heads"]["waypoint"]["ne"]
    for head in metrics["heads"].values():
        assert head["ade"] > 0 and {"expert", "blind", "wrong_instruction"} <= head["controls"].keys()
        for scores in (head["actions"]["original"], head["actions"]["relabelled"]):
            percentage = 100 * scores["samples"]["straight"] / sum(scores["samples"].values())
            assert scores["always_straight"]["accuracy"] == pytest.approx(percentage, abs=0.01)
            assert scores["mean_recall"] == pytest.approx(np.mean(list(scores["recall"].values())), abs=0.01)
    assert "were well formed" in printed and "stage one of" in (tmp_path / "report.html").read_text()


def test_bundle_generates_the_same_completion_without_torch(run_cli, freefly_policy, freefly_bundle, city, tmp_path):
    city.read("train")[0].frames.images[0].save(frame := tmp_path / "frame.png")
    for head in ("waypoint", "language"):
        expected, exported = (
            json.loads(
                run_cli("predict", directory, "--image", frame, "--instruction", "Go to the red tower.", "--head", head)
            )
            for directory in (freefly_policy, freefly_bundle)
        )
        np.testing.assert_allclose(expected.pop("waypoints"), exported.pop("waypoints"), atol=1e-3)
        assert expected["reasoning"] == exported["reasoning"] and expected["action"] == exported["action"] in ACTIONS
    program = f"""
import sys, numpy
from flyvla.runtime import open_bundle
pilot = open_bundle({str(freefly_bundle)!r})
print(pilot.step(pilot.start("Fly."), numpy.zeros((9, 16, 3), "uint8")).reply.text, "torch" in sys.modules)
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, check=True, text=True).stdout
    assert printed.startswith("<think>") and printed.endswith("False\n")


@pytest.mark.parametrize(
    "override", ["heads.flow.type=dual", "heads.flow={type: dual, thinking: false}", "heads.flow.type=waypoint"]
)
def test_one_key_swaps_the_flow_head(override, small_overrides, tmp_path):
    pilot = open_pilot(
        train(
            load_recipe(
                "demo", [*small_overrides, override, "stages.sft.steps=25", "observation.max_answer_tokens=40"]
            ),
            tmp_path,
        )
    )
    plan = pilot.step(pilot.start("Fly to the red tower."), np.zeros((9, 16, 3), np.uint8))
    assert plan.waypoints.shape == (12, 4)
    first_tag = plan.reply and plan.reply.text.partition(">")[0]
    assert first_tag == ("<action" if "false" in override else "<think" if "dual" in override else None)


def test_missing_rationales_are_reported_before_data_are_loaded(run_cli, tmp_path):
    message = run_cli("train", "freefly", "data.root=nowhere", "--out", tmp_path / "run", status=2)
    assert "flyvla data annotate" in message and "heads.dual.thinking=false" in message
