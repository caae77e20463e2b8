import json

import numpy as np
import pytest

from flyvla.config.schema import load_data_recipe
from flyvla.datamodules import arrow_store
from flyvla.datamodules.arrow_store import read_episodes

NAMES = ["ash", "elm", "fir", "oak", "yew"]


@pytest.fixture
def import_arguments(write_flights, tmp_path):
    root = write_flights(tmp_path / "flights", NAMES)
    data = f"data={{source: flights, root: {root}, held_out: {{val: null, unseen: [yew]}}}}"
    return "data", "import", "demo", data, "observation.image_size=[32,32]", "--out", tmp_path / "out"


def test_interrupted_import_resumes_and_finished_import_is_skipped(import_arguments, run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr(arrow_store, "MAX_EPISODES_PER_SHARD", 1)
    encode_episode = arrow_store._encode_episode
    encoded_ids = []

    def record_and_encode(episode, **options):
        encoded_ids.append(episode.id)
        return encode_episode(episode, **options)

    monkeypatch.setattr(arrow_store, "_encode_episode", record_and_encode)
    image_path = tmp_path / "flights/fir/10.png"
    original_bytes = image_path.read_bytes()
    image_path.write_bytes(original_bytes[:60])
    assert "Episode fir: " in run_cli(*import_arguments, status=2) and not (tmp_path / "out/train").exists()
    image_path.write_bytes(original_bytes)
    for _ in range(2):
        run_cli(*import_arguments)
        assert encoded_ids == ["ash", "elm", "fir", "fir", "oak", "yew"]

    source = load_data_recipe(
        "demo", [f"data={{source: stored, root: {tmp_path / 'out'}, exclude: [elm]}}"]
    ).data.build()
    assert source.splits == ["train", "unseen"] and [episode.id for episode in source.read("train")] == [
        "ash",
        "fir",
        "oak",
    ]
    (episode,) = source.read("unseen")
    assert episode.camera.width == 64 and [image.size for image in episode.pictures()] == [(32, 32)] * 4
    np.testing.assert_allclose(np.asarray(episode.load_image(3))[0, 0], (30, 0, 0), atol=2)


def test_import_of_different_data_requires_replace(import_arguments, run_cli, tmp_path):
    run_cli(*import_arguments)
    assert "--replace" in run_cli(*import_arguments, "data.exclude=[ash]", status=2)
    assert len(read_episodes(tmp_path / "out/train").episodes) == 4
    run_cli(*import_arguments, "data.exclude=[ash]", "--replace")
    assert len(read_episodes(tmp_path / "out/train").episodes) == 3


def test_corrupt_image_in_public_dataset_is_skipped_and_recorded(write_openfly, write_flights, run_cli, tmp_path):
    record = {"gpt_instruction": "Go.", "action": [1, 0], "index_list": [0, 1], "pos": [[0, 0, 9], [3, 0, 9]]}
    records = [record | {"image_path": f"env/{name}", "yaw": [0, 0]} for name in "ab"]
    encoded_image = (write_flights(tmp_path / "flights", ["oak"]) / "oak/8.png").read_bytes()
    (write_openfly(tmp_path / "OpenFly", records, [encoded_image], "folders") / "env/a/1.png").write_text("broken")
    (tmp_path / "OpenFly/Annotation/seen.json").unlink()
    assert "env/a: " in run_cli(
        "data", "import", "openfly-smol", f"data.root={tmp_path / 'OpenFly'}", "--out", tmp_path / "out"
    )
    summary = json.loads(run_cli("data", "inspect", tmp_path / "out", "--split", "train", "--json"))
    assert summary["episodes"] == 1 and list(summary["faulty"]["unreadable_frames"]) == ["env/a"]


def test_dataset_corrupted_after_verification_is_rejected(import_arguments, run_cli, tmp_path, monkeypatch):
    monkeypatch.setattr("flyvla.storage.cache.MIN_COMPUTE_SECONDS", 0)
    run_cli(*import_arguments)
    (file,) = (tmp_path / "out/train").rglob("*.arrow")
    file.write_bytes(file.read_bytes().replace(b"the oak", b"the elm"))
    assert "is corrupt" in run_cli("data", "inspect", tmp_path / "out", "--json", status=2)
