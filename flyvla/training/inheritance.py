"""Derives the architecture of a stage's policy from the recipe, the stage and the previous policy."""

from collections.abc import Collection, Mapping
from dataclasses import asdict, replace
from typing import Any

from flyvla.config.schema import Recipe
from flyvla.console import console
from flyvla.policy.model import PolicyConfig


def build_policy_config(recipe: Recipe, stage_name: str, previous: PolicyConfig | None = None) -> PolicyConfig:
    """Return the policy config of the stage `stage_name` of `recipe`.

    It keeps every trained module of `previous`, unless the stage's `memory` or `prior` setting removes that module.
    """
    stage = recipe.stages[stage_name]
    stage_settings = asdict(stage.config)
    config = PolicyConfig(
        trunk=recipe.trunk, observation=replace(recipe.observation), waypoints=recipe.waypoints, heads=recipe.heads
    )
    if previous and stage.factory.requires_trained_policy:
        # Such a stage cannot adapt a policy to different inputs.
        observation = replace(
            config.observation,
            memory=previous.observation.memory,
            history=previous.observation.history,
            history_spacing=previous.observation.history_spacing,
        )
        config = _copy_priors(replace(config, observation=observation), previous, previous.heads)
    requested = _apply_stage_settings(config, stage_settings)
    if not previous:
        return requested
    inherited = _apply_stage_settings(_keep_trained_modules(config, previous), stage_settings)
    if inherited != requested:
        console.print(
            f"Stage {stage_name} keeps the memory, prior and past actions that the previous policy was trained with. "
            "To remove one, set the stage's `memory` or `prior`."
        )
    return inherited


def _apply_stage_settings(config: PolicyConfig, settings: Mapping[str, Any]) -> PolicyConfig:
    """Apply the `memory`, `history` and `prior` overrides, of those that the stage's `Config` declares."""
    overrides = {key: settings[key] for key in ("memory", "history") if settings.get(key) is not None}
    config = replace(config, observation=replace(config.observation, **overrides))
    return config.with_head_setting("prior", prior) if (prior := settings.get("prior")) else config


def _keep_trained_modules(config: PolicyConfig, previous: PolicyConfig) -> PolicyConfig:
    observation = config.observation
    if previous.observation.event_slots and not observation.event_slots:
        observation = replace(observation, memory="events", events=previous.observation.events)
    if previous.observation.past_actions and not observation.past_actions:
        observation = replace(observation, past_actions=previous.observation.past_actions)
    head_names = [name for name in previous.heads if previous.get_head_setting(name, "prior") == "motion"]
    return _copy_priors(replace(config, observation=observation), previous, head_names)


def _copy_priors(config: PolicyConfig, previous: PolicyConfig, head_names: Collection[str]) -> PolicyConfig:
    """Give each of `head_names` its `prior` from `previous`, where both configs have that head and that setting."""
    heads = dict(config.heads)
    for name, head in config.heads.items():
        if name in head_names and config.get_head_setting(name, "prior"):
            prior = previous.get_head_setting(name, "prior")
            heads[name] = replace(head, config=replace(head.config, prior=prior)) if prior else head
    return replace(config, heads=heads)
