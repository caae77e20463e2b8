import pytest

from flyvla.datamodules.reasoning.annotation_files import read_rationales
from flyvla.datamodules.reasoning.labels import ReasoningLabel
from flyvla.errors import UserError

LINE = '{"Episode": "a", "frame": 0, "action": "Turn  Left", "rationale": " It is\\nthere. "}'


def test_bom_line_endings_case_and_whitespace_are_normalized(tmp_path):
    path = tmp_path / "rationales.jsonl"
    path.write_text(f"\ufeff\r\n{LINE}\r\n\r\n", newline="")
    assert read_rationales(path) == {("a", 0): ReasoningLabel(action="turn left", rationale="It is there.")}


@pytest.mark.parametrize(
    ("second_line", "message"),
    [
        (LINE, "duplicate rationale"),
        (LINE.replace("Left", "lft"), 'Did you mean "turn left"'),
        ("{}", '"episode" must'),
    ],
)
def test_invalid_record_is_reported_with_line_number(second_line, message, tmp_path):
    path = tmp_path / "rationales.jsonl"
    path.write_text(f"{LINE}\n{second_line}")
    with pytest.raises(UserError, match=f"line 2: .*{message}"):
        read_rationales(path)


def test_frame_index_may_be_integral_float(tmp_path):
    line = '{"episode": "a", "frame": 12.0, "action": "stop", "rationale": "It is there."}'
    path = tmp_path / "rationales.jsonl"
    path.write_text(line)
    assert str(list(read_rationales(path))) == "[('a', 12)]"
    path.write_text(line.replace("12.0", "12.5"))
    with pytest.raises(UserError, match='"frame" must be an integer'):
        read_rationales(path)
