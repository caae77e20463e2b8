"""Converts nested settings to and from flat mappings, which are keyed by the key path of each leaf."""

from collections.abc import Mapping
from functools import reduce
from operator import getitem
from typing import Any

KeyPath = tuple[str, ...]


def flatten_tree(tree: Mapping[str, Any]) -> dict[KeyPath, Any]:
    """Return the leaves of `tree` by key path, in order. Lists and empty mappings are leaves."""
    leaves: dict[KeyPath, Any] = {}
    for key, value in tree.items():
        if isinstance(value, dict) and value:
            leaves |= {(str(key), *path): leaf for path, leaf in flatten_tree(value).items()}
        else:
            leaves[(str(key),)] = value
    return leaves


def build_tree(leaves: Mapping[KeyPath, Any]) -> dict[str, Any]:
    """Nest `leaves`, inverting `flatten_tree`. A path replaces an earlier leaf whose path is a prefix of it."""
    tree: dict[str, Any] = {}
    for (*parents, key), value in leaves.items():
        node = tree
        for parent in parents:
            if not (isinstance(node.get(parent), dict) and node[parent]):
                node[parent] = {}
            node = node[parent]
        node[key] = value
    return tree


def get_value(tree: Mapping[str, Any], path: KeyPath) -> Any:
    """Return the value at `path` in `tree`, or raise a KeyError."""
    return reduce(getitem, path, tree)


def format_key(path: KeyPath) -> str:
    """Return `path` as a dotted key, such as `stages.sft.steps`."""
    return ".".join(path)
