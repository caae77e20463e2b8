"""Loads untyped recipes: YAML inheritance (`extends`), command-line overrides and `${...}` interpolation."""

import re
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any, cast

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from flyvla.config.registry import HEAD, SOURCE, STAGE
from flyvla.config.scalars import resolve_scalars_like
from flyvla.config.yaml_loader import MAX_DEPTH, parse_scalar, parse_yaml
from flyvla.errors import UserError, require, require_choice, require_valid_unicode
from flyvla.storage.files import read_text

Tree = dict[str, Any]


def list_builtin_recipes() -> dict[str, Path]:
    """Return the path of each recipe that is installed with flyvla, by name."""
    paths = Path(str(resources.files("flyvla.recipes"))).glob("*.yaml")
    return {path.stem: path for path in sorted(paths)}


def read_recipe(name: str) -> Tree:
    """Read the recipe `name`, a built-in name or a path, and merge it with the recipes that it extends."""
    return _read_with_parents(_find_recipe_file(name, Path()), descendants=())


def read_tree(path: Path) -> Tree:
    """Read the YAML mapping in `path`. It may contain `AmbiguousScalar` values, which `parse_config` resolves."""
    tree = parse_yaml(read_text(path), str(path))
    require(isinstance(tree, dict), f"{path} must contain a mapping of settings.")
    return cast(Tree, tree)


def apply_overrides(tree: Tree, overrides: Sequence[str]) -> Tree:
    """Return `tree` merged with `overrides`, which have the form `KEY=VALUE`. A later override has precedence."""
    override_tree: Tree = {}
    for override in overrides:
        override_tree = _merge_trees(override_tree, _parse_override(override))
    return extend_recipe(tree, override_tree)


def extend_recipe(parent: Tree, child: Tree) -> Tree:
    """Return the recipe `parent` merged with `child`, which has precedence. A null head or stage removes it."""
    for key, selector in (("heads", HEAD.selector), ("stages", STAGE.selector)):
        child_sections = child.get(key)
        parent_sections = parent.get(key)
        for name, section in child_sections.items() if isinstance(child_sections, dict) else ():
            require(
                section is not None or (isinstance(parent_sections, dict) and name in parent_sections),
                f"{key}.{name} is null, which removes an inherited section, but no such section exists. "
                "Use {} to add one with default settings.",
            )
            # The selector defaults to the section's name. Set it explicitly, so that a change of class is detected.
            parent_section = parent_sections.get(name) if isinstance(parent_sections, dict) else None
            if isinstance(section, dict) and selector in section and isinstance(parent_section, dict):
                parent = {**parent, key: {**parent[key], name: {selector: name, **parent_section}}}
    return _merge_trees(parent, child)


def resolve_interpolations(tree: Tree) -> Tree:
    """Return `tree` with every `${...}` interpolation replaced by its value."""
    try:
        # `allow_objects` lets an AmbiguousScalar pass through.
        config = OmegaConf.create(tree, flags={"allow_objects": True})
        return cast(Tree, OmegaConf.to_container(config, resolve=True))
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key}: {str(error).splitlines()[0]}.") from error
    except RecursionError:
        raise UserError("A ${...} interpolation in the recipe is nested too deeply.") from None


def restore_interpolations(resolved: Any, unresolved: Any) -> Any:
    """Return the settings `resolved`, but with the value from `unresolved` wherever that has an interpolation."""
    if isinstance(resolved, dict) and isinstance(unresolved, dict):
        return {key: restore_interpolations(value, unresolved.get(key)) for key, value in resolved.items()}
    return resolve_scalars_like(unresolved, resolved) if "${" in str(unresolved) else resolved


def _parse_override(override: str) -> Tree:
    """Parse `KEY=VALUE`. VALUE is YAML if it starts a list, a mapping or a quoted string, and otherwise one scalar."""
    require_valid_unicode(override, "The override")
    require(re.match(r"[\w-]+(\.[\w-]+)*=", override), f'The override "{override}" is not of the form KEY=VALUE.')
    key, _, text = override.partition("=")
    names = key.split(".")
    require(len(names) <= MAX_DEPTH, f"The key of an override is nested more than {MAX_DEPTH} levels deep.")
    is_yaml = text.lstrip().startswith(("[", "{", '"', "'"))
    value = parse_yaml(text, f"The value of {key}") if is_yaml else parse_scalar(text)
    for name in reversed(names):
        value = {name: value}
    return cast(Tree, value)


def _find_recipe_file(name: str, base_directory: Path) -> Path:
    if Path(name).suffix.lower() in (".yaml", ".yml") or len(Path(name).parts) > 1:
        return base_directory / name
    builtin_recipes = list_builtin_recipes()
    require_choice("recipe", name, builtin_recipes)
    return builtin_recipes[name]


def _read_with_parents(path: Path, descendants: tuple[Path, ...]) -> Tree:
    require(path.resolve() not in descendants, f"{path} extends itself.")
    tree = read_tree(path)
    parent_name = tree.pop("extends", None)
    if parent_name is None:
        return extend_recipe({}, tree)
    parent_path = _find_recipe_file(str(parent_name), path.parent)
    return extend_recipe(_read_with_parents(parent_path, (*descendants, path.resolve())), tree)


def _merge_trees(parent: Any, child: Any) -> Any:
    """Merge mappings recursively. If `child` selects another component class, the settings of `parent` are dropped."""
    if not (isinstance(parent, dict) and isinstance(child, dict)):
        return child
    selectors = (HEAD.selector, SOURCE.selector, STAGE.selector)
    if any(key in parent and key in child and parent[key] != child[key] for key in selectors):
        return child
    # A key such as the scene name 5 is an integer in YAML, and a string in an override.
    inherited = {str(key): value for key, value in parent.items()}
    return inherited | {str(key): _merge_trees(inherited.get(str(key)), value) for key, value in child.items()}
