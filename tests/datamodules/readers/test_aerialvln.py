import json

from flyvla.datamodules.readers.aerialvln import read_annotations


def test_float_ids_are_formatted_as_integers(tmp_path):
    record = {
        "episode_id": 7.0,
        "scene_id": 5.0,
        "instruction": {"instruction_text": "Fly on."},
        "start_rotation": [1, 0, 0, 0],
        "goals": [{"position": [5, 0, -3]}],
        "reference_path": [[0, 0, -3], [5, 0, -3]],
        "actions": [1, 0],
    }
    (tmp_path / "train.json").write_text(json.dumps({"episodes": [record]}))
    (episode,) = read_annotations(tmp_path / "train.json")
    assert (episode.id, episode.scene) == ("7", "5")
