"""Train, fly and deploy language-guided drone policies."""

from importlib import import_module
from typing import TYPE_CHECKING

from flyvla.config.environment import disable_telemetry, redirect_unwritable_caches

if TYPE_CHECKING:
    from flyvla.config.schema import load_recipe
    from flyvla.training.datamodule import PolicyDataModule
    from flyvla.training.module import PolicyModule

__version__ = "0.1.0"
__all__ = ["PolicyDataModule", "PolicyModule", "load_recipe"]

_MODULE_BY_EXPORT = {
    "PolicyDataModule": "flyvla.training.datamodule",
    "PolicyModule": "flyvla.training.module",
    "load_recipe": "flyvla.config.schema",
}

disable_telemetry()
redirect_unwritable_caches()


def __getattr__(name: str) -> object:
    """Import a public name on first use, so that `import flyvla` loads no torch."""
    if name not in _MODULE_BY_EXPORT:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULE_BY_EXPORT[name]), name)
