"""Resolves each YAML scalar to its source text or its parsed value, depending on the type of its field."""

from collections.abc import Mapping
from dataclasses import is_dataclass
from types import UnionType
from typing import Any, Union, get_args, get_origin, get_type_hints

from flyvla.config.yaml_loader import AmbiguousScalar, format_scalar


def resolve_scalars(value: Any, annotation: Any = Any) -> Any:
    """Return `value` with source text wherever `annotation` has `str`, and parsed values elsewhere."""
    union_types = get_args(annotation) if get_origin(annotation) in (Union, UnionType) else (annotation,)
    if isinstance(value, Mapping):
        for schema in filter(is_dataclass, union_types):
            field_types = get_type_hints(schema)
            return {key: resolve_scalars(item, field_types.get(key, Any)) for key, item in value.items()}
        key_type, item_type = _find_type_arguments(union_types, dict) or (Any, Any)
        return {resolve_scalars(key, key_type): resolve_scalars(item, item_type) for key, item in value.items()}
    if isinstance(value, list):
        item_type, *_ = _find_type_arguments(union_types, list) or _find_type_arguments(union_types, tuple) or (Any,)
        return [resolve_scalars(item, item_type) for item in value]
    parsed = value.value if isinstance(value, AmbiguousScalar) else value
    is_type_allowed = type(parsed) in union_types or (type(parsed) is int and float in union_types)
    if str in union_types and isinstance(parsed, int | float) and not is_type_allowed:
        return format_scalar(value)
    return parsed


def resolve_scalars_like(value: Any, reference: Any) -> Any:
    """Return `value` with source text wherever `reference`, the same settings after validation, has a string."""
    if isinstance(value, Mapping) and isinstance(reference, Mapping):
        return {key: resolve_scalars_like(item, reference.get(str(key))) for key, item in value.items()}
    if isinstance(value, list) and isinstance(reference, list) and len(value) == len(reference):
        return list(map(resolve_scalars_like, value, reference))
    return resolve_scalars(value, str if isinstance(reference, str) else Any)


def _find_type_arguments(union_types: tuple[Any, ...], container: type) -> tuple[Any, ...]:
    return next((get_args(option) for option in union_types if get_origin(option) is container), ())
