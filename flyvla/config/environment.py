"""Environment variables for other libraries. `import flyvla` sets them, before those libraries are imported."""

import atexit
import os
import shutil
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

TELEMETRY_OPT_OUTS = {
    # ONNX Runtime stores a device id, and uploads events to Microsoft.
    "ORT_DISABLE_TELEMETRY": "1",
    # huggingface_hub, hf_xet, transformers and trl report versions and usage to the Hub.
    "HF_HUB_DISABLE_TELEMETRY": "1",
    # datasets reports each load_dataset call, also for local files.
    "HF_UPDATE_DOWNLOAD_COUNTS": "0",
}
# These libraries compile into the user's cache directory, and fail or warn if they cannot write there.
BUILD_CACHE_VARIABLES = ("WARP_CACHE_PATH", "MPLCONFIGDIR", "TORCH_EXTENSIONS_DIR")
HUB_CACHE_VARIABLES = ("HF_HUB_CACHE", "HF_XET_CACHE")


def disable_telemetry() -> None:
    """Opt out of every library's telemetry, except where the user has set its variable."""
    missing_variables = {name: value for name, value in TELEMETRY_OPT_OUTS.items() if not os.environ.get(name)}
    os.environ.update(missing_variables)
    # A library that the program imported earlier has already read its variable.
    for module_name, name in (
        ("huggingface_hub.constants", "HF_HUB_DISABLE_TELEMETRY"),
        ("datasets.config", "HF_UPDATE_DOWNLOAD_COUNTS"),
    ):
        if name in missing_variables and module_name in sys.modules:
            setattr(sys.modules[module_name], name, missing_variables[name] == "1")
    if "ORT_DISABLE_TELEMETRY" in missing_variables and "onnxruntime" in sys.modules:
        sys.modules["onnxruntime"].disable_telemetry_events()


def get_cache_home() -> Path:
    """Return the user's cache directory: `$XDG_CACHE_HOME`, or by default `~/.cache`."""
    # Path.home() raises for a user id that has no passwd entry, as in many containers.
    home = Path(os.path.expanduser("~"))  # noqa: PTH111
    return Path(os.environ.get("XDG_CACHE_HOME") or (home if home.is_absolute() else Path("/")) / ".cache")


def is_writable(directory: Path) -> bool:
    """Return whether files can be created in `directory`, after creating it if necessary."""
    ancestor = next(path for path in (directory, *directory.absolute().parents) if os.access(path, os.F_OK))
    return ancestor.is_dir() and os.access(ancestor, os.W_OK | os.X_OK)


def redirect_unwritable_caches() -> None:
    """If the cache directory is read-only, point other libraries to a temporary directory, removed at exit."""
    cache_home = get_cache_home()
    if is_writable(cache_home):
        return
    variable_names = list(BUILD_CACHE_VARIABLES)
    # The models in a read-only Hub cache must stay accessible.
    if "HF_HOME" not in os.environ and not os.access(cache_home / "huggingface" / "hub", os.R_OK):
        variable_names += HUB_CACHE_VARIABLES
    if missing_variables := [name for name in variable_names if name not in os.environ]:
        # A bundle needs none of these caches, and may run with no writable directory at all.
        with suppress(OSError):
            directory = Path(tempfile.mkdtemp(prefix="flyvla-cache-"))
            atexit.register(shutil.rmtree, directory, ignore_errors=True)
            os.environ.update({name: str(directory / name.lower()) for name in missing_variables})
