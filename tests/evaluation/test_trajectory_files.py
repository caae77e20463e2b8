import json

import pytest

from flyvla.errors import UserError
from flyvla.evaluation.trajectory_files import read_trajectories, score_trajectories
from flyvla.protocols import Trajectory


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("{", "one JSON object per line"),
        ({"id": "a"}, "earlier line"),
        ({"stopped": "false"}, "true or false"),
        ({"poses": []}, "x, y, z, yaw"),
        ({"poses": [[0, 0, 0, 0], [0, 0]]}, "x, y, z, yaw"),
        ({"poses": [[0, 0, None, 0]]}, "finite"),
    ],
)
def test_invalid_record_is_reported_with_line_number(tmp_path, line, message):
    valid_record = {"id": "a", "poses": [[0, 0, 0, 0]], "stopped": True}
    invalid_line = line if isinstance(line, str) else json.dumps({**valid_record, "id": "b", **line})
    (tmp_path / "flights.jsonl").write_text(f"\ufeff{json.dumps(valid_record)}\r\n\r\n{invalid_line}\r\n")
    with pytest.raises(UserError, match=f"line 3.*{message}"):
        read_trajectories(tmp_path / "flights.jsonl")


def test_wrong_coordinate_frame_and_unknown_id_are_rejected(default_city):
    (episode,) = default_city.sample("val", 1, seed=0)
    flipped = Trajectory(episode.id, episode.poses * (1, -1, -1, -1), stopped=True)
    with pytest.raises(UserError, match="from its episode's start"):
        score_trajectories([episode], [flipped], "openflyv2")
    with pytest.raises(UserError, match='"other" matches no episode'):
        score_trajectories([episode], [Trajectory("other", episode.poses, stopped=True)], "openflyv2")
