"""Builds the modules of a recipe's stages, so that all of them are checked before the first one trains."""

from dataclasses import dataclass

from flyvla.config.schema import Recipe
from flyvla.training.datamodule import PolicyDataModule
from flyvla.training.module import PolicyModule
from flyvla.training.stage_policies import RunProgress, create_stage_policies
from flyvla.training.training_data import TrainingData


@dataclass
class StageQueue:
    """The stages that remain to be trained, in order."""

    modules: dict[str, PolicyModule]
    data_fingerprint: str

    def pop(self) -> tuple[str, PolicyModule]:
        """Remove the next stage, and return its name and its module, which has the previous stage's final weights."""
        name = next(iter(self.modules))
        module = self.modules.pop(name)
        module.initialize_policy()
        return name, module


def build_stages(recipe: Recipe, progress: RunProgress | None = None) -> StageQueue:
    """Return the stages of `recipe` that remain after `progress`, by default all, each with its data module."""
    progress = progress or RunProgress()
    data = TrainingData(recipe)
    stage_names = list(recipe.stages)[progress.finished_stage_count :]
    modules = {}
    for name, stage_policy in create_stage_policies(data, stage_names, progress).items():
        module = PolicyModule(recipe.to_tree(), name, stage_policy)
        module.recipe = recipe
        module.attach_datamodule(PolicyDataModule(data, name))
        modules[name] = module
    return StageQueue(modules, data.compute_fingerprint(module.stage.datasets))
