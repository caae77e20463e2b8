"""Resolves the components of a recipe, by built-in name or by an import path such as `my_lab.heads:Orbit`."""

import importlib
from collections.abc import Mapping
from dataclasses import asdict, dataclass, fields, replace
from typing import Any, Protocol, TypeVar, cast, runtime_checkable

from omegaconf import OmegaConf
from omegaconf.errors import ConfigKeyError, MissingMandatoryValue, OmegaConfBaseException

from flyvla.config.scalars import resolve_scalars, resolve_scalars_like
from flyvla.errors import UserCodeError, UserError, require, require_choice

T = TypeVar("T")


@dataclass(frozen=True)
class ComponentSpec:
    """A component's class, `factory`, with its settings, `config`, which is an instance of `factory.Config`."""

    name: str  # the built-in name or the import path
    factory: Any
    config: Any
    weight: float = 1.0  # the loss weight, for a head

    def build(self, *arguments: Any) -> Any:
        """Instantiate the component with its config, followed by `arguments`."""
        return self.factory(self.config, *arguments)


@dataclass(frozen=True)
class ComponentRegistry:
    """Parses the recipe sections of one component category, such as heads or worlds."""

    package: str  # its `BUILT_IN` maps built-in names to import paths
    selector: str  # the key of a section that names the class

    def parse_section(self, section: Any, config_key: str, trust_code: bool = True) -> ComponentSpec:
        """Import the class that `section` selects, and validate the other keys against the class's `Config`.

        `config_key` is the section's dotted key, for error messages. Import paths are rejected without `trust_code`.
        """
        _require_mapping(section, config_key)
        settings = dict(section)
        name = settings.pop(self.selector, None)
        selector_key = f"{config_key}.{self.selector}"
        require(isinstance(name, str), f"{selector_key} is {name!r}, expected a built-in name or an import path.")
        factory = self._import_factory(name, selector_key, trust_code)
        # An import path can name any object.
        require(hasattr(factory, "Config"), f"{config_key}: {name} has no Config, the dataclass of its settings.")
        config = parse_config(factory.Config, settings, config_key)
        # Nested components are built later. Parsing them now reports invalid settings and untrusted code early.
        for key, registry, nested_section in get_nested_components(config):
            raw_section = _get_section(settings, key)
            merged_section = {**nested_section, **raw_section} if raw_section else nested_section
            component = registry.parse_section(merged_section, f"{config_key}.{key}", trust_code)
            if raw_section:
                # Only the nested schema determines which scalars of the section are strings.
                _get_section(vars(config), key).update(resolve_scalars_like(raw_section, registry.to_dict(component)))
        return ComponentSpec(name=name, factory=factory, config=config)

    def to_dict(self, component: ComponentSpec) -> dict[str, Any]:
        """Return `component` as a recipe section. This inverts `parse_section`."""
        return {self.selector: component.name, **asdict(component.config)}

    def _import_factory(self, name: str, config_key: str, trust_code: bool) -> Any:
        if ":" in name:
            require(
                trust_code, f"{config_key} imports {name}, which is not part of flyvla. Allow it with --trust-code."
            )
            return import_object(name, config_key)
        import_paths = importlib.import_module(self.package).BUILT_IN
        require_choice(config_key, name, import_paths)
        return import_object(import_paths[name], config_key)


@dataclass
class LossWeight:
    """The schema of a head's `weight` key."""

    weight: float = 1.0

    def __post_init__(self) -> None:
        require(0 <= self.weight < float("inf"), f"weight is {self.weight}, expected 0 or more.")


class HeadRegistry(ComponentRegistry):
    """The registry of heads. Every head accepts the key `weight`, whether or not its `Config` declares it."""

    def parse_section(self, section: Any, config_key: str, trust_code: bool = True) -> ComponentSpec:
        """Parse `section` as the base class does, and store its `weight` in the result."""
        _require_mapping(section, config_key)
        settings = {key: value for key, value in section.items() if key != "weight"}
        head = super().parse_section(settings, config_key, trust_code)
        declares_weight = any(field.name == "weight" for field in fields(head.config))
        default_weight = head.config.weight if declares_weight else LossWeight.weight
        weight = parse_config(LossWeight, {"weight": section.get("weight", default_weight)}, config_key).weight
        config = replace(head.config, weight=weight) if declares_weight else head.config
        return replace(head, config=config, weight=weight)

    def to_dict(self, component: ComponentSpec) -> dict[str, Any]:
        """Return `component` as a recipe section, including its `weight`."""
        return {**super().to_dict(component), "weight": component.weight}


HEAD = HeadRegistry(package="flyvla.heads", selector="type")
SOURCE = ComponentRegistry(package="flyvla.datamodules", selector="source")
QUESTIONS = ComponentRegistry(package="flyvla.datamodules.vqa", selector="source")
WORLD = ComponentRegistry(package="flyvla.worlds", selector="type")
STAGE = ComponentRegistry(package="flyvla.stages", selector="objective")

# The key, the registry and the section of a component inside another component's config.
NestedComponent = tuple[str, ComponentRegistry, Any]


@runtime_checkable
class CompositeConfig(Protocol):
    """A config with sections that are components themselves, such as the sources of a mixture."""

    @property
    def nested(self) -> list[NestedComponent]:
        """The components inside this config."""


def get_nested_components(config: object) -> list[NestedComponent]:
    """Return the components inside `config`, which has none unless it is a `CompositeConfig`."""
    return config.nested if isinstance(config, CompositeConfig) else []


def import_object(path: str, config_key: str) -> Any:
    """Import `path`, which has the form `MODULE:NAME` and is the value of `config_key`.

    An invalid path raises a UserError. An exception inside a user's module raises a UserCodeError.
    """
    module_name, _, attribute = path.partition(":")
    error_prefix = f"{config_key}: {path} cannot be imported"
    require(all(module_name.split(".")), f"{error_prefix}: expected MODULE:NAME, such as my_lab.heads:Orbit.")
    try:
        module = importlib.import_module(module_name)
    except UserError:
        raise
    except Exception as error:
        is_module_missing = isinstance(error, ModuleNotFoundError) and f"{module_name}.".startswith(f"{error.name}.")
        is_extra_missing = isinstance(error, ImportError) and module_name.startswith("flyvla.")
        if is_module_missing or is_extra_missing:
            raise UserError(f"{error_prefix}: {error}.") from error
        raise UserCodeError(f"{error_prefix}: {module_name} raised {error!r}.") from error
    require(hasattr(module, attribute), f"{error_prefix}: module {module_name!r} has no attribute {attribute!r}.")
    return getattr(module, attribute)


def parse_config(schema: type[T], settings: Any, config_key: str, file_name: str = "") -> T:
    """Validate the mapping `settings`, and return it as an instance of the dataclass `schema`.

    Errors name `config_key`, the dotted key of `settings`, and `file_name` if they are not from a recipe.
    """
    _require_mapping(settings, config_key)
    prefix = f"{config_key}." if config_key else ""
    try:
        merged = OmegaConf.merge(OmegaConf.structured(schema), resolve_scalars(settings, schema))
        return cast(T, OmegaConf.to_object(merged))
    except MissingMandatoryValue as error:
        key = f"{prefix}{error.full_key}"
        remedy = f"Add it to {file_name}." if file_name else f"Set it in the recipe, or add {key}=... to the command."
        raise UserError(f"{key} needs a value. {remedy}") from error
    except OmegaConfBaseException as error:
        key = f"{prefix}{error.full_key or ''}".rstrip(".")
        if isinstance(error, ConfigKeyError):
            parent_key = key.removesuffix(str(error.key))
            require_choice("key", key, [parent_key + field.name for field in fields(cast(Any, error.object_type))])
        raise UserError(f"{key}: {str(error).splitlines()[0]}.") from error
    except TypeError as error:
        raise UserError(f"In {config_key}: expected a list and got a mapping, or the reverse ({error}).") from error
    except UserError as error:
        raise UserError(str(error) if file_name else f"In {config_key or 'the recipe'}: {error}") from error


def instantiate_sections(sections: Mapping[str, Any], base_class: type[T], config_key: str) -> list[T]:
    """Return one instance of `base_class` for each of `sections` that is not null.

    The `type` of a section is the import path of a subclass, and its other keys are the constructor's arguments.
    `config_key` is the dotted key of `sections`, for error messages.
    """
    instances = []
    for name, section in sections.items():
        if section is None:
            continue
        key = f"{config_key}.{name}"
        path = isinstance(section, Mapping) and section.get("type")
        require(isinstance(path, str) and ":" in path, f"{key}.type needs an import path, such as my_lab.logs:Logger.")
        factory = import_object(str(path), key)
        require(
            isinstance(factory, type) and issubclass(factory, base_class),
            f"{key}: {path} is not a {base_class.__name__}.",
        )
        try:
            instances.append(factory(**{argument: value for argument, value in section.items() if argument != "type"}))
        except Exception as error:
            raise UserError(f"{key}: {path} cannot be instantiated: {error}") from error
    return instances


def _require_mapping(settings: Any, config_key: str) -> None:
    require(isinstance(settings, Mapping), f"{config_key} is {settings!r}, expected a mapping of settings.")


def _get_section(settings: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return the mapping at `key`, which is `FIELD` or `FIELD.NAME`, or an empty mapping if there is none."""
    field_name, _, entry_name = key.partition(".")
    section = settings.get(field_name)
    if entry_name and isinstance(section, dict):
        section = next((entry for name, entry in section.items() if str(name) == entry_name), None)
    return section if isinstance(section, dict) else {}
