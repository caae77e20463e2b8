import json
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

from flyvla.config.loader import read_tree
from flyvla.errors import UserError


@given(st.lists(st.text("019_.:-+exno", max_size=5) | st.floats(allow_nan=False) | st.integers() | st.booleans()))
def test_stored_yaml_round_trips_without_ambiguous_scalars(tmp_path_factory, values):
    file = tmp_path_factory.getbasetemp() / "stored.yaml"
    file.write_text(OmegaConf.to_yaml({"values": values}))
    assert json.dumps(read_tree(file)["values"]) == json.dumps(values)


def test_aliases_and_merge_keys_are_expanded(tmp_path):
    (tmp_path / "recipe.yaml").write_text("a: &base {x: 1, y: 2}\nb: {<<: *base, y: 3}")
    assert read_tree(tmp_path / "recipe.yaml")["b"] == {"x": 1, "y": 3}


def build_alias_bomb(template):
    levels = [f"a{level}: &a{level} " + template % ", ".join([f"*a{level - 1}"] * 9) for level in range(1, 12)]
    return "\n".join(["a0: &a0 {x: 1}", *levels])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a: " + "[" * 100_000 + "]" * 100_000, "nested more than"),
        ("a: " + "{a: " * 200 + "1" + "}" * 200, "nested more than"),
        ("a: &a [*a]", "nested more than"),
        (build_alias_bomb("[%s]"), "more than 10,000 keys and values"),
        (build_alias_bomb("{<<: [%s]}"), "more than 10,000 keys and values"),
        ('a: "left \\ud800"', "U\\+D800"),
        ('a: "\\UFFFFFFFF"', "not valid YAML"),
        ("a: {5: 1, 5: 2}", "duplicate key"),
    ],
    ids=["lists", "mappings", "cycle", "aliases", "merge-keys", "surrogate", "escape", "duplicate"],
)
def test_pathological_yaml_is_rejected_quickly(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    start_time = time.process_time()
    with pytest.raises(UserError, match=rf"recipe\.yaml.*{message}"):
        read_tree(tmp_path / "recipe.yaml")
    assert time.process_time() - start_time < 5
