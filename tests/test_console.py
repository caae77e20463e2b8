import pytest

from flyvla.console import track_progress


@pytest.mark.parametrize("description", ["d[/old]", "[bold]d", "d:smile:", "d\\[old]", "{task}"])
def test_progress_description_is_printed_verbatim(description, capsys):
    assert list(track_progress(range(3), description)) == [0, 1, 2]
    assert description in capsys.readouterr().err
