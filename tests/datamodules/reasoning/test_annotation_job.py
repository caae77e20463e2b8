import json
from collections import Counter

import pytest

from flyvla.config.schema import load_recipe
from flyvla.datamodules.vqa.json_files import read_conversations
from flyvla.errors import UserError
from flyvla.training.builder import build_stages


@pytest.fixture
def output_path(tmp_path):
    return tmp_path / "annotations.jsonl"


@pytest.fixture
def run_annotate(run_cli, teacher, freefly_overrides, output_path):
    """Return a function that runs `flyvla data annotate` against the mock teacher, and returns the stored records."""

    def run_command(*options, status=0):
        endpoint = ["--url", f"http://127.0.0.1:{teacher.server_port}/v1", "--model", "tutor", "--concurrency", 4]
        arguments = ["freefly-nano", *freefly_overrides, *endpoint, "--out", output_path, *options]
        run_cli("data", "annotate", *arguments, status=status)
        return [json.loads(line) for line in output_path.read_text().splitlines()] if output_path.exists() else []

    return run_command


def build_sft_dataset(overrides):
    return build_stages(load_recipe("freefly-nano", overrides)).modules["sft"].stage.datasets.navigation


def get_frame_keys(records):
    return {(record["episode"], record["frame"]) for record in records}


def test_rationales_are_requested_concurrently_attributed_and_trained_on(
    run_annotate, output_path, teacher, freefly_overrides, monkeypatch
):
    monkeypatch.setenv("TUTOR_KEY", "sesame")
    records = run_annotate("--limit", 40, "--key-variable", "TUTOR_KEY")
    assert len(records) == 40 and 1 < teacher.max_concurrency <= 4
    assert {(record["labels"], record["teacher"]) for record in records} == {("model-labelled", "tutor")}
    assert {authorization for authorization, _ in teacher.requests} == {"Bearer sesame"}
    assert not any("sesame" in path.read_text() for path in output_path.parent.iterdir())
    assert {len(content) - 1 for _, content in teacher.requests} == {1, 2, 3, 4}

    overrides = [*freefly_overrides, f"annotations.rationales={output_path}"]
    with pytest.raises(UserError, match="Name a `reranker`"):
        build_sft_dataset(overrides)
    dataset = build_sft_dataset([*overrides, "stages.grpo.rewards.grounding=null"])
    rationales = {dataset.get_frame_reference(index).label.rationale for index in range(len(dataset))}
    assert rationales == {record["rationale"] for record in records}
    assert len(dataset) == 40
    with pytest.raises(UserError, match="expected the expert action"):
        build_sft_dataset([*overrides, "heads.dual.relabel=16"])


def test_resume_after_server_error_and_partial_line_loses_and_repeats_nothing(run_annotate, output_path, teacher):
    write_valid_response = teacher.create_response
    teacher.create_response = lambda prompt: write_valid_response(prompt) if len(teacher.requests) < 10 else None
    initial_records = run_annotate(status=2)
    assert 5 <= len(initial_records) < len(teacher.requests) < 16
    with output_path.open("a") as file:
        file.write('{"labels": "model-labelled", "teach')
    teacher.create_response = write_valid_response
    teacher.requests = []
    records = run_annotate("--limit", 20)
    assert records[: len(initial_records)] == initial_records and len(teacher.requests) == 20
    assert len(get_frame_keys(records)) == len(initial_records) + 20


@pytest.mark.parametrize("options", [("--task", "instructions"), ("heads.dual.relabel=0",)])
def test_output_of_different_job_is_not_modified(options, run_annotate):
    assert run_annotate("--limit", 2) == run_annotate(*options, status=2)


def test_contradictory_responses_are_rejected_and_not_requested_again(run_annotate, output_path, teacher):
    write_valid_response = teacher.create_response
    teacher.create_response = lambda prompt: "I climb over it."
    assert run_annotate("--limit", 3) == [] and len(teacher.requests) == 6
    teacher.create_response = write_valid_response
    accepted_records = run_annotate("--limit", 2)
    rejections = output_path.with_suffix(".rejected.jsonl").read_text()
    assert rejections.count("mentions ascend") == 3
    assert len(get_frame_keys([*accepted_records, *map(json.loads, rejections.splitlines())])) == 5


def test_limit_takes_seeded_sample_stratified_by_scene(run_annotate, output_path, freefly_overrides):
    episodes = load_recipe("freefly-nano", freefly_overrides).data.build().read("train")
    scene_by_id = {episode.id: episode.scene for episode in episodes}
    frame_keys = get_frame_keys(run_annotate("--limit", 10))
    assert list(Counter(scene_by_id[episode_id] for episode_id, _ in frame_keys).values()) == [5, 5]
    assert len({episode_id for episode_id, _ in frame_keys}) > 2
    output_path.unlink()
    run_annotate("--limit", 4)
    assert get_frame_keys(run_annotate("--limit", 6)) == frame_keys


def test_annotated_instructions_override_episode_instructions(run_annotate, output_path, teacher, freefly_overrides):
    teacher.create_response = lambda prompt: "Seek the  zeppelin."
    assert len(run_annotate("--task", "instructions")) == 12
    dataset = build_sft_dataset([*freefly_overrides, f"annotations.instructions={output_path}"])
    assert dataset.get_frame_reference(0).episode.instruction == "Seek the zeppelin."


def test_question_output_is_valid_vqa_file(run_annotate, output_path, teacher):
    teacher.create_response = lambda prompt: "**Question:** What is a tower?\n\n**Answer:** A tall house."
    run_annotate("--task", "questions", "--limit", 2)
    conversation, _ = read_conversations(output_path, output_path.parent)
    assert conversation.turns == (("What is a tower?", "A tall house."),)
    assert conversation.load_image().size == (128, 64)
