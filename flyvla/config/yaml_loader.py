"""YAML parsing with size limits. It keeps the source text of numbers and booleans, for string fields."""

import re
from typing import Any

import yaml
from yaml.constructor import ConstructorError
from yaml.representer import SafeRepresenter

from flyvla.errors import UserError, require_valid_unicode

MAX_DEPTH = 32
MAX_NODE_COUNT = 10_000
TAG_PREFIX = "tag:yaml.org,2002:"
# YAML 1.1 requires both a dot and a signed exponent, so it would read 1e-4 as a string.
EXPONENT_FLOAT = re.compile(r"[-+]?[0-9][0-9_]*(\.[0-9_]*)?[eE][-+]?[0-9]+\Z")


class AmbiguousScalar:
    """A number or boolean in a non-canonical spelling, such as `010`, `1.10` or `no`.

    The type of the field selects `text` or `value`. YAML that flyvla writes is canonical, and contains none.
    """

    def __init__(self, text: str, value: float) -> None:
        self.text = text
        self.value = value

    def __repr__(self) -> str:
        return self.text

    def __eq__(self, other: object) -> bool:
        return isinstance(other, AmbiguousScalar) and self.text == other.text

    def __hash__(self) -> int:
        return hash(self.text)


def format_scalar(value: Any) -> str:
    """Return the source text of the parsed scalar `value`."""
    if type(value) in (bool, int, float):
        return str(SafeRepresenter().represent_data(value).value)
    return str(value)


def parse_yaml(text: str, source: str) -> Any:
    """Parse `text` as one YAML document. `source` names the file or the argument in errors."""
    try:
        return yaml.load(text, _Loader)
    # PyYAML passes an escape such as \UFFFFFFFF to chr unchecked.
    except (yaml.YAMLError, ValueError, OverflowError) as error:
        raise UserError(f"{source} is not valid YAML: {' '.join(str(error).split())}") from error
    except RecursionError:
        raise UserError(f"{source}: the YAML is nested more than {MAX_DEPTH} levels deep.") from None
    except UserError as error:
        raise UserError(f"{source}: {error}") from error


def parse_scalar(text: str) -> Any:
    """Parse `text` as one plain scalar, in which `#`, `:` and other YAML indicators have no meaning."""
    loader = _Loader("")
    tag = loader.resolve(yaml.ScalarNode, text.strip(), (True, False))
    value = loader.construct_object(yaml.ScalarNode(tag, text.strip()))
    if isinstance(value, str):
        return text
    if value is None or text == text.strip():
        return value
    return AmbiguousScalar(text, value.value if isinstance(value, AmbiguousScalar) else value)


class _Loader(yaml.SafeLoader):
    def construct_document(self, node: yaml.Node) -> Any:
        _validate_nodes(node)
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.Node, deep: bool = False) -> dict[Any, Any]:
        """Keep every key as text, except a canonical integer, whose text `str` recovers."""
        if not isinstance(node, yaml.MappingNode):
            raise ConstructorError(problem="expected a mapping", problem_mark=node.start_mark)
        self.flatten_mapping(node)
        mapping = {}
        for key_node, value_node in node.value:
            text = self.construct_text(key_node)
            key = self.construct_object(key_node)
            mapping[key if type(key) is int else text] = self.construct_object(value_node, deep)
        return mapping

    def construct_text(self, node: yaml.ScalarNode) -> str:
        text = str(self.construct_scalar(node))
        require_valid_unicode(text, "the value")
        return text

    def construct_number_or_boolean(self, node: yaml.ScalarNode) -> Any:
        text = self.construct_text(node)
        try:
            # YAML 1.1 would read a field of view of 070 as octal, and so as 56.
            is_decimal = re.fullmatch(r"[-+]?[0-9]+", text) and node.tag == f"{TAG_PREFIX}int"
            value = int(text) if is_decimal else yaml.SafeLoader.yaml_constructors[node.tag](self, node)
            return value if format_scalar(value) == text else AmbiguousScalar(text, value)
        except (LookupError, ValueError):
            # PyYAML's patterns also match text that is not a number, such as 0x_.
            return text


_Loader.add_implicit_resolver(f"{TAG_PREFIX}float", EXPONENT_FLOAT, list("-+0123456789"))
for _name in ("bool", "int", "float"):
    _Loader.add_constructor(TAG_PREFIX + _name, _Loader.construct_number_or_boolean)
for _name in ("str", "timestamp", "value", "merge"):
    _Loader.add_constructor(TAG_PREFIX + _name, _Loader.construct_text)


def _validate_nodes(root: yaml.Node) -> None:
    """Reject duplicate keys, and a document that exceeds the limits once its aliases are expanded."""
    stack = [(root, 1)]
    node_count = 1
    while stack:
        node, depth = stack.pop()
        if isinstance(node, yaml.ScalarNode):
            continue
        children = node.value
        if isinstance(node, yaml.MappingNode):
            _require_unique_keys(node)
            children = [child for pair in node.value for child in pair]
        node_count += len(children)
        if depth > MAX_DEPTH:
            raise UserError(f"the YAML is nested more than {MAX_DEPTH} levels deep.")
        if node_count > MAX_NODE_COUNT:
            raise UserError(f"the YAML has more than {MAX_NODE_COUNT:,} keys and values, with aliases expanded.")
        stack.extend((child, depth + 1) for child in children)


def _require_unique_keys(node: yaml.MappingNode) -> None:
    key_texts = set()
    for key, _ in node.value:
        if isinstance(key, yaml.ScalarNode) and key.tag != f"{TAG_PREFIX}merge":
            if key.value in key_texts:
                raise ConstructorError(problem=f"found duplicate key {key.value!r}", problem_mark=key.start_mark)
            key_texts.add(key.value)
