"""Redacts secrets and absolute paths from the settings that are stored in a policy or a bundle."""

import re
from pathlib import PureWindowsPath
from typing import Any

from flyvla.config.trees import KeyPath, build_tree, flatten_tree

# OmegaConf's marker for a mandatory value that is missing.
REDACTED = "???"
SECRET_NAME = re.compile(
    r"(?i)(^|[_-]|api|access)(key|token|password|passwd|secret|credentials?|auth|authorization)$|^secret[_-]"
)
ABSOLUTE_PATH = re.compile(r"""(^|[\s,=:'"])(/[^\s/]|~\w|\\\\\w|[A-Za-z]:(\\|/[^/]))|^/|:///""")
# Credentials are passed as user information or in the query string.
PRIVATE_URL = re.compile(r"://([^/\s]*@|\S*\?)")
ENVIRONMENT_REFERENCE = re.compile(r"\$\{oc\.env:\s*\w+\s*}")


def redact_recipe(tree: dict[str, Any]) -> dict[str, Any]:
    """Return the recipe `tree` without private values, loggers and callbacks. This function is idempotent."""
    if "machine" in tree:
        # Loggers and callbacks take arbitrary arguments, and a trained policy does not need them.
        tree = {**tree, "machine": {**tree["machine"], "loggers": {}, "callbacks": {}}}
    leaves = flatten_tree(redact_settings(tree))
    # A cache is rebuilt on demand, so another machine can use the default cache directory.
    return build_tree({path: value for path, value in leaves.items() if (path[-1], value) != ("cache", REDACTED)})


def redact_settings(tree: dict[str, Any]) -> dict[str, Any]:
    """Return `tree` with `REDACTED` for every secret, absolute path and URL that may contain credentials."""
    leaves = flatten_tree(tree)
    return build_tree({path: REDACTED if _is_private(path[-1], value) else value for path, value in leaves.items()})


def find_redacted_keys(tree: dict[str, Any]) -> list[KeyPath]:
    """Return the key path of every value in `tree` that is `REDACTED`."""
    return [path for path, value in flatten_tree(tree).items() if value == REDACTED]


def redact_model_name(name: str) -> str:
    """Shorten `name` to `./BASENAME` if it is an absolute path. That form is neither a built-in name nor a Hub id."""
    # PureWindowsPath splits at both slashes and backslashes.
    return f"./{PureWindowsPath(name).name}" if ABSOLUTE_PATH.search(name) else name


def redact_trunk(index: dict[str, Any]) -> dict[str, Any]:
    """Return a policy's `index` without the directory that its trunk was loaded from."""
    trunk = {**index["trunk"], "name": redact_model_name(index["trunk"]["name"])}
    return {**index, "trunk": trunk, "architecture": _clear_model_paths(index["architecture"])}


def _clear_model_paths(config: Any) -> Any:
    if not isinstance(config, dict):
        return config
    return {key: "" if key == "_name_or_path" else _clear_model_paths(value) for key, value in config.items()}


def _is_private(key: str, value: Any) -> bool:
    if isinstance(value, dict):
        return any(_is_private(str(name), item) for name, item in value.items())
    if isinstance(value, list | tuple):
        return any(_is_private(key, item) for item in value)
    if not (isinstance(value, str) and value) or ENVIRONMENT_REFERENCE.fullmatch(value):
        return False
    return bool(SECRET_NAME.search(key) or ABSOLUTE_PATH.search(value) or PRIVATE_URL.search(value))
