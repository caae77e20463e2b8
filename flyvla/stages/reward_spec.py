"""Parses the `rewards` section of a stage: named functions with weights."""

import math
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from flyvla.config.registry import import_object
from flyvla.errors import UserError, require, require_choice


@dataclass(frozen=True)
class RewardSpec:
    """One entry of `rewards`, with its function resolved."""

    name: str
    path: str  # a built-in name, or an import path
    function: Callable[..., Any]
    weight: float
    arguments: dict[str, Any]  # the keys of its section other than `function` and `weight`

    @staticmethod
    def parse_sections(sections: Mapping[str, Any], built_in: Mapping[str, Any]) -> list["RewardSpec"]:
        """Parse the entries of `sections` that are not null. `built_in` holds the built-in functions by name."""
        specs = [
            RewardSpec.parse_section(name, section, built_in)
            for name, section in sections.items()
            if section is not None
        ]
        require(specs, "rewards is empty, expected at least one reward that is not null.")
        return specs

    @staticmethod
    def parse_section(name: str, section: Any, built_in: Mapping[str, Any]) -> "RewardSpec":
        """Parse `section`. Its `function` is an import path or a key of `built_in`, and defaults to `name`."""
        config_key = f"rewards.{name}"
        require(isinstance(section, Mapping), f"{config_key} is {section!r}, expected a mapping such as {{weight: 2}}.")
        arguments = dict(section)
        path = str(arguments.pop("function", name))
        weight = arguments.pop("weight", 1.0)
        require(
            type(weight) in (int, float) and math.isfinite(weight),
            f"{config_key}.weight is {weight!r}, expected a finite number.",
        )
        if ":" not in path:
            require_choice("reward", path, built_in)
        function = import_object(path, config_key) if ":" in path else built_in[path]
        require(callable(function), f"{config_key}: {path} is not a function.")
        return RewardSpec(name=name, path=path, function=function, weight=weight, arguments=arguments)


@contextmanager
def wrap_reward_errors(name: str) -> Iterator[None]:
    """Re-raise any exception as a UserError that names the reward `name`, because the reward may be user code."""
    try:
        yield
    except UserError as error:
        raise UserError(f'The reward "{name}" failed: {error}') from error
    except Exception as error:
        # The first two stack frames are this function and the caller of the reward.
        stack = "".join(traceback.format_tb(error.__traceback__)[2:]).rstrip()
        details = f"\nTraceback (most recent call last):\n{stack}" if stack else ""
        raise UserError(f'The reward "{name}" failed: {type(error).__name__}: {error}{details}') from error
