import os
import subprocess
import sys

import pytest

VARIABLE_PREFIXES = ("ORT_", "HF_", "XDG_", "WARP_", "MPL", "TORCH_EXTENSIONS", "DO_NOT_TRACK", "DISABLE_TELEMETRY")
HUB_IMPORTS = "import datasets.config, huggingface_hub.constants"


def run_python(home, *arguments, **variables):
    """Run Python without the variables that importing flyvla has set in this process."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith(VARIABLE_PREFIXES)}
    environment |= {"HOME": str(home), "HF_HUB_OFFLINE": "1", **variables}
    result = subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    return result


def test_onnx_runtime_is_imported_with_telemetry_disabled(tmp_path):
    # The hook stops the program before ONNX Runtime could report anything.
    program = """
import os, sys

def check_import(event, arguments):
    if event == "import" and arguments[0] == "onnxruntime":
        assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"

sys.addaudithook(check_import)
from flyvla.runtime.onnx_backend import onnxruntime
from onnx.parser import parse_model

model = parse_model('<ir_version: 9, opset_import: ["" : 18]> g (float[1] x) => (float[1] y) {y = Relu(x)}')
onnxruntime.InferenceSession(model.SerializeToString())
"""
    run_python(tmp_path, "-c", program)
    assert list(tmp_path.rglob("*")) == []


@pytest.mark.parametrize("imports", [f"import flyvla; {HUB_IMPORTS}", f"{HUB_IMPORTS}; import flyvla"])
def test_hugging_face_telemetry_is_disabled_in_either_import_order(tmp_path, imports):
    settings = "huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS"
    assert run_python(tmp_path, "-c", f"{imports}; print({settings})").stdout.split() == ["True", "False"]


def test_caches_use_temp_directory_when_home_is_unwritable(tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "tmp").mkdir()
    program = """
import os, flyvla, huggingface_hub.constants, matplotlib, warp

warp.init()
matplotlib.get_cachedir()
os.makedirs(huggingface_hub.constants.HF_HUB_CACHE)
"""
    result = run_python(tmp_path / "file" / "home", "-c", program, TMPDIR=str(tmp_path / "tmp"))
    assert "MPLCONFIGDIR" not in result.stderr
    assert list((tmp_path / "tmp").iterdir()) == []


def test_caches_are_not_redirected_when_home_is_writable(tmp_path):
    program = "import flyvla; from huggingface_hub.constants import HF_HUB_CACHE; print(HF_HUB_CACHE)"
    assert run_python(tmp_path, "-c", program).stdout.strip() == str(tmp_path / ".cache" / "huggingface" / "hub")
