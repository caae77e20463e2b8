"""The data fingerprint in run.json must stay stable across releases, or existing runs cannot be resumed."""

import json

from PIL import Image

from flyvla.config.schema import load_recipe
from flyvla.training.runner import train

# From the run.json that commit 800ea79 wrote for the same files and overrides.
RELEASED_FINGERPRINT = "f89e69b82186a82b9f6a8c849efa45bc855ed633bc822a639e7286388a88ed92"


def write_dataset(directory):
    """Write one flight, its rationales and its questions. Integer poses make the hash platform-independent."""
    flight_directory = directory / "flights" / "oak"
    flight_directory.mkdir(parents=True)
    (directory / "flights" / "flights.yaml").write_text("{frame: enu, length: m, angle: degrees, fov: 90}")
    (flight_directory / "instruction.txt").write_text("Fly to the oak.\n")
    (flight_directory / "poses.csv").write_text("x,y,z,yaw\n" + "".join(f"{3 * row},0,30,0\n" for row in range(8)))
    for row in range(8):
        Image.new("RGB", (128, 64)).save(flight_directory / f"{row}.png")
    rationales = [
        {"episode": "oak", "frame": 0, "action": "straight", "rationale": "The oak is far."},
        {"episode": "oak", "frame": 2, "action": "straight", "rationale": "It's the café's \"oak\"."},
    ]
    (directory / "rationales.json").write_text(json.dumps(rationales))
    messages = [
        {"from": "human", "value": "What's this?"},
        {"from": "gpt", "value": "A café."},
        {"from": "human", "value": "How far?"},
        {"from": "gpt", "value": "30 m"},
    ]
    questions = [{"image": "flights/oak/0.png", "conversations": messages[:count]} for count in (2, 4)]
    (directory / "questions.json").write_text(json.dumps(questions))


def test_fingerprint_with_reasoning_labels_and_questions_matches_release(tmp_path):
    write_dataset(tmp_path)
    recipe_path = tmp_path / "recipe.yaml"
    recipe = {
        "data": {"source": "flights", "root": str(tmp_path / "flights"), "held_out": {"val": None, "unseen": None}},
        "trunk": {"name": "nano"},
        "observation": {"image_size": [128, 64], "max_answer_tokens": 64},
        "heads": {"dual": {}, "language": {}},
        "annotations": {"rationales": str(tmp_path / "rationales.json")},
        "questions": {"source": "files", "splits": {"train": str(tmp_path / "questions.json")}},
        "stages": {"sft": {"steps": 1, "batch_size": 4}},
        "eval": {"splits": ["train"]},
        "machine": {"accelerator": "cpu", "cpu_processes": 1},
    }
    recipe_path.write_text(json.dumps(recipe))
    train(load_recipe(str(recipe_path)), tmp_path / "run")
    assert json.loads((tmp_path / "run" / "run.json").read_text())["data"] == RELEASED_FINGERPRINT
