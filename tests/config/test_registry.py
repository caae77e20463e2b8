import pytest


@pytest.mark.parametrize(
    "invalid_code", ["import nmupy", "import os; os.pth", "undefined", "open('absent')", "def f(:"]
)
def test_exception_in_user_module_prints_traceback(invalid_code, tmp_path, monkeypatch, run_cli):
    (tmp_path / "invalid_reader.py").write_text(f"\n{invalid_code}\n")
    monkeypatch.syspath_prepend(tmp_path)
    error = run_cli("data", "generate", "data.source=invalid_reader:Reader", status=2)
    assert "Traceback" in error and 'invalid_reader.py", line 2' in error


@pytest.mark.parametrize("path", ["absent:Reader", "absent.inner:Reader", "os:Absent", ":Reader", ".os:Reader"])
def test_invalid_import_path_prints_no_traceback(path, run_cli):
    error = run_cli("data", "generate", f"data.source={path}", status=2)
    assert "cannot be imported" in error and "Traceback" not in error
