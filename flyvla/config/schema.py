"""The recipe dataclasses, and the functions that load and validate recipes."""

import re
from collections.abc import Sequence
from dataclasses import asdict, dataclass, fields, replace
from pathlib import Path
from typing import Any

from flyvla.config.evaluation import EvalConfig
from flyvla.config.loader import Tree, apply_overrides, read_recipe, resolve_interpolations, restore_interpolations
from flyvla.config.machine import TrainerConfig
from flyvla.config.redaction import REDACTED, find_redacted_keys, redact_model_name
from flyvla.config.registry import HEAD, QUESTIONS, SOURCE, STAGE, ComponentSpec, get_nested_components, parse_config
from flyvla.config.scalars import resolve_scalars
from flyvla.config.start_policy import inherit_from_start
from flyvla.config.stored_recipe import format_recipe, migrate_recipe, restore_recipe
from flyvla.config.trees import format_key
from flyvla.errors import require, require_choice
from flyvla.runtime.preprocessor import ObservationConfig
from flyvla.runtime.reasoning import ReasoningSpec
from flyvla.storage.manifest import RECIPE_FILE
from flyvla.trunks.config import TrunkConfig
from flyvla.waypoints import WaypointConfig


@dataclass
class AnnotationsConfig:
    """The paths of annotation files, in the format that `flyvla data annotate` writes."""

    rationales: str | None = None  # by default, they are generated from the source's landmarks
    instructions: str | None = None  # overrides the instructions of the training episodes


@dataclass(frozen=True)
class Recipe:
    """A validated recipe, with one field per top-level key."""

    seed: int
    start: str | None  # a policy directory to continue from
    trunk: TrunkConfig
    observation: ObservationConfig
    waypoints: WaypointConfig
    heads: dict[str, ComponentSpec]
    data: ComponentSpec
    questions: ComponentSpec | None
    annotations: AnnotationsConfig
    stages: dict[str, ComponentSpec]
    eval: EvalConfig
    machine: TrainerConfig
    raw_tree: Tree  # the merged YAML, with its interpolations unresolved

    @property
    def reasoning_head_name(self) -> str | None:
        """The name of the head that writes a completion, if there is one."""
        return next(iter(self._read_reasoning_specs()), None)

    @property
    def reasoning(self) -> ReasoningSpec | None:
        """The `reasoning` of that head before training."""
        return next(iter(self._read_reasoning_specs().values()), None)

    def _read_reasoning_specs(self) -> dict[str, ReasoningSpec]:
        specs = {
            name: head.factory.read_reasoning_spec(head.config, self.waypoints) for name, head in self.heads.items()
        }
        return {name: spec for name, spec in specs.items() if spec}

    def to_resolved_tree(self) -> Tree:
        """Return every effective setting, including defaults."""
        sections = {key: asdict(getattr(self, key)) for key in _DATACLASS_SECTIONS}
        return {
            "seed": self.seed,
            "start": self.start,
            **sections,
            "heads": {name: HEAD.to_dict(head) for name, head in self.heads.items()},
            "data": SOURCE.to_dict(self.data),
            "questions": self.questions and QUESTIONS.to_dict(self.questions),
            "stages": {name: STAGE.to_dict(stage) for name, stage in self.stages.items()},
        }

    def redact_trunk_name(self) -> "Recipe":
        """Return the recipe with `trunk.name` as a policy stores it, for training that takes its trunk from one."""
        return replace(self, trunk=replace(self.trunk, name=redact_model_name(self.trunk.name)))

    def to_tree(self) -> Tree:
        """Return every setting, with no environment variable expanded."""
        return restore_interpolations(self.to_resolved_tree(), self.raw_tree)

    def to_yaml(self) -> str:
        """Return `to_tree` as YAML. It may contain secrets, which `save_policy` redacts."""
        return format_recipe(self.to_tree())


@dataclass(frozen=True)
class DataRecipe:
    """The recipe sections that data commands need. It omits `heads` and `stages`, which would import torch."""

    data: ComponentSpec
    observation: ObservationConfig
    waypoints: WaypointConfig
    eval: EvalConfig
    start: str | None = None


_DATACLASS_SECTIONS: dict[str, Any] = {
    "trunk": TrunkConfig,
    "observation": ObservationConfig,
    "waypoints": WaypointConfig,
    "annotations": AnnotationsConfig,
    "eval": EvalConfig,
    "machine": TrainerConfig,
}


def load_recipe(name: str, overrides: Sequence[str] = ()) -> Recipe:
    """Load the built-in recipe or the YAML file `name`. Each of `overrides` is `KEY=VALUE`, with a dotted key."""
    return parse_recipe(_merge_recipe(name, overrides))


def parse_recipe(raw_tree: Tree) -> Recipe:
    """Resolve the interpolations in the merged YAML `raw_tree`, and validate it against the dataclasses."""
    _require_unredacted(raw_tree)
    tree = resolve_interpolations(raw_tree)
    seed = resolve_scalars(tree.get("seed", 0))
    require(type(seed) is int and 0 <= seed < 2**32, f"seed is {seed!r}, expected an integer from 0 to 2**32 - 1.")
    start = resolve_scalars(tree.get("start"), str | None)
    require(start is None or isinstance(start, str), f"start is {start!r}, expected the path of a policy directory.")
    sections = {key: parse_config(schema, tree.get(key, {}), key) for key, schema in _DATACLASS_SECTIONS.items()}
    return Recipe(
        seed=seed,
        start=start,
        questions=_parse_questions(tree, trust_code=True),
        heads={
            key: HEAD.parse_section(head, f"heads.{key}")
            for key, head in _list_named_sections(tree, "heads", HEAD.selector)
        },
        data=_parse_source(tree.get("data", {}), "data", sections["observation"]),
        stages={
            key: STAGE.parse_section(stage, f"stages.{key}")
            for key, stage in _list_named_sections(tree, "stages", STAGE.selector)
        },
        raw_tree=raw_tree,
        **sections,
    )


def load_data_recipe(recipe: str | Tree, overrides: Sequence[str] = ()) -> DataRecipe:
    """Load the data sections of `recipe`, which is a name, a path or a tree, with `overrides` applied."""
    raw_tree = _merge_recipe(recipe, overrides)
    _require_unredacted({"data": raw_tree.get("data")})
    tree = resolve_interpolations(raw_tree)
    sections = {
        key: parse_config(_DATACLASS_SECTIONS[key], tree.get(key, {}), key)
        for key in ("observation", "waypoints", "eval")
    }
    start = resolve_scalars(tree.get("start"), str | None)
    return DataRecipe(
        data=_parse_source(tree.get("data", {}), "data", sections["observation"]), start=start, **sections
    )


def load_evaluation_config(
    path: Path, overrides: Sequence[str], trust_code: bool
) -> tuple[ComponentSpec, ComponentSpec | None, EvalConfig]:
    """Return the `data`, `questions` and `eval` sections of the stored recipe at `path`, with `overrides` applied.

    Without `trust_code`, the stored recipe may not import code, or name a remote simulator or an LLM judge.
    """
    section_names = ("data", "questions", "eval")
    for key in apply_overrides({}, overrides):
        require(
            key in section_names, f'"{key}" cannot be set on a trained policy: only eval.*, data.* and questions.* can.'
        )
    stored = restore_recipe(path)
    # An untrusted policy could name any host, and any environment variable to send to it as the API key.
    if not trust_code and stored["eval"].pop("judge", None):
        require(
            "judge" in (apply_overrides({}, overrides).get("eval") or {}),
            f"{path} names a judge, which would receive answers and an API key. Allow it with --trust-code, "
            "set a different one with eval.judge.*, or add eval.judge=null.",
        )
    raw_tree = apply_overrides({key: stored.get(key) for key in section_names}, overrides)
    remote_hosts = (
        _find_hosts(raw_tree["data"]) - _find_hosts(apply_overrides({}, overrides)) - {"127.0.0.1", "localhost"}
    )
    require(
        trust_code or not remote_hosts,
        f"{path} names a simulator at {', '.join(sorted(remote_hosts))}. Allow it with --trust-code, or set the host.",
    )
    _require_unredacted(raw_tree)
    tree = resolve_interpolations(raw_tree)
    data = SOURCE.parse_section(tree["data"], "data", trust_code)
    return data, _parse_questions(tree, trust_code), parse_config(EvalConfig, tree["eval"], "eval")


def _merge_recipe(recipe: str | Tree, overrides: Sequence[str]) -> Tree:
    tree = read_recipe(recipe) if isinstance(recipe, str) else recipe
    if isinstance(recipe, str) and Path(recipe).name == RECIPE_FILE:
        tree = migrate_recipe(tree, Path(recipe).parent)
    raw_tree = apply_overrides(inherit_from_start(tree, overrides), overrides)
    raw_tree.pop("inherit", None)
    for key in raw_tree:
        require_choice("key", str(key), ["seed", "start", "heads", "data", "questions", "stages", *_DATACLASS_SECTIONS])
    return raw_tree


def _require_unredacted(tree: Tree) -> None:
    keys = [format_key(path) for path in find_redacted_keys(tree)]
    require(
        not keys,
        f"{', '.join(keys)} needs a value. Add {' '.join(f'{key}=...' for key in keys)} to the command. "
        f"A stored policy has {REDACTED} in place of absolute paths and secrets.",
    )


def _parse_source(section: Any, config_key: str, observation: ObservationConfig) -> ComponentSpec:
    """Parse a source. If its `image_size` is null, it caches frames at the policy's image size."""
    data = SOURCE.parse_section(section, config_key)
    if "image_size" in {field.name for field in fields(data.config)} and data.config.image_size is None:
        data.config.image_size = observation.image_size
    for key, registry, nested_section in get_nested_components(data.config):
        if registry is SOURCE:
            nested_section.update(SOURCE.to_dict(_parse_source(nested_section, f"{config_key}.{key}", observation)))
    return data


def _find_hosts(tree: Any) -> set[str]:
    if not isinstance(tree, dict):
        return set()
    return {str(tree["host"])} if "host" in tree else set().union(*map(_find_hosts, tree.values()))


def _parse_questions(tree: Tree, trust_code: bool) -> ComponentSpec | None:
    section = tree.get("questions")
    return None if section is None else QUESTIONS.parse_section(section, "questions", trust_code)


def _list_named_sections(tree: Tree, key: str, selector: str) -> list[tuple[str, Any]]:
    """Return the non-null sections under `key`. The `selector` of each defaults to the section's name."""
    sections = tree.get(key) or {}
    require(
        isinstance(sections, dict), f"{key} is {type(sections).__name__}, expected a mapping from names to settings."
    )
    enabled = {str(name): section for name, section in sections.items() if section is not None}
    require(enabled, f"{key} is empty, expected at least one entry.")
    for name in enabled:
        require(re.fullmatch(r"[\w-]+", name), f'{key}: "{name}" may contain only letters, digits, - and _.')
    return [(name, {selector: name, **body} if isinstance(body, dict) else body) for name, body in enabled.items()]
