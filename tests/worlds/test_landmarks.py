from types import SimpleNamespace

import pytest

from flyvla.errors import UserError
from flyvla.worlds.landmarks import read_landmarks


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ("Total,30,12,9", "line 4: x, y and top are the sums"),
        ("\x1b[32mthe mill,5,5,5", "line 4: .* control character"),
    ],
)
def test_invalid_landmark_row_is_rejected(tmp_path, row, message):
    (tmp_path / "landmarks.csv").write_text(f"name,x,y,top\nthe lawn,10,2,1\nthe bridge,20,10,8\n{row}\n")
    with pytest.raises(UserError, match=message):
        read_landmarks(tmp_path / "landmarks.csv", SimpleNamespace(bounds=None))
