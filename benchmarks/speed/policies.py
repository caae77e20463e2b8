"""Creates the untrained policies and bundles that are benchmarked."""

from pathlib import Path
from typing import Any

import torch

from flyvla.config.schema import load_recipe
from flyvla.datamodules.generation.city import City, CityConfig
from flyvla.export.bundle import ExportConfig, export_bundle
from flyvla.policy.serialization import save_policy
from flyvla.storage.manifest import BUNDLE, POLICY
from flyvla.training.stage_policies import create_untrained_policy

from .qwen_configs import CONFIG_BUILDERS, save_model_files
from .timer import RoundTimer

CALIBRATION_EPISODE_COUNT = 3


def prepare_policy(
    timer: RoundTimer,
    output_directory: str,
    recipe_name: str,
    overrides: list[str],
    qwen_spec: dict[str, Any] | None,
    precisions: list[str],
) -> None:
    """Write `policy` and a bundle for each of `precisions` to `output_directory`, unless they exist.

    The policy is that of `recipe_name` with `overrides`. `qwen_spec` replaces its trunk with a random Qwen. It holds
    the `model_type`, and the `dimensions` for that type's entry of `CONFIG_BUILDERS`.
    """
    root = Path(output_directory)
    if not POLICY.is_format_directory(root / "policy"):
        if qwen_spec:
            model_config = CONFIG_BUILDERS[qwen_spec["model_type"]](**qwen_spec["dimensions"])
            trunk_directory = save_model_files(root / "trunk", model_config)
            overrides = [f"trunk={{name: {trunk_directory}, random_weights: true}}", *overrides]
        save_untrained_policy(recipe_name, overrides, root / "policy")
    for precision in precisions:
        if not BUNDLE.is_format_directory(root / precision):
            config = ExportConfig(precision=precision, calibration_episodes=CALIBRATION_EPISODE_COUNT)
            export_bundle(root / "policy", root / precision, config=config)
    timer.end_round()


def save_untrained_policy(recipe_name: str, overrides: list[str], output_directory: Path) -> int:
    """Save the initial policy of the last SFT stage to `output_directory`, and return its parameter count.

    The recipe is `recipe_name` with `overrides`, and with the city as its data source.
    """
    recipe = load_recipe(recipe_name, ["data.source=city", *overrides])
    stage_name = [name for name, stage in recipe.stages.items() if stage.name == "sft"][-1]
    policy = create_untrained_policy(recipe, City(CityConfig()), stage_name=stage_name)
    # A zero-initialized layer would make a head's output independent of the trunk, so every comparison would pass.
    for parameter in policy.heads.parameters():
        if not parameter.any():
            torch.nn.init.normal_(parameter, std=0.02)
    save_policy(policy, output_directory, recipe.to_yaml())
    return sum(map(torch.numel, policy.parameters()))
