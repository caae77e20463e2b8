from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from flyvla.config.loader import list_builtin_recipes
from flyvla.config.schema import load_data_recipe, load_recipe
from flyvla.errors import UserError


def test_child_recipe_and_overrides_take_precedence_over_parent(tmp_path):
    (tmp_path / "parent.yaml").write_text("extends: demo\nseed: 3\nheads: {flow: {depth: 5}}")
    (tmp_path / "child.yml").write_text(
        "extends: parent.yaml\nheads: {grounding: null}\nstages: {more: {objective: sft}}"
    )
    recipe = load_recipe(str(tmp_path / "child.yml"), ["heads.flow.steps=2", "stages.more.optimiser.lr=1e-5"])
    flow = recipe.heads["flow"].config
    assert (recipe.seed, flow.depth, flow.steps) == (3, 5, 2)
    assert flow.width == load_recipe("demo").heads["flow"].config.width
    assert (list(recipe.heads), list(recipe.stages)) == (["flow"], ["sft", "more"])
    assert recipe.stages["more"].config.optimiser.lr == 1e-5


def test_changing_source_drops_inherited_settings(tmp_path):
    (tmp_path / "city.yaml").write_text("extends: demo\ndata: {episodes: 5}")
    recipe = load_recipe(str(tmp_path / "city.yaml"), ["data.root=here", "data.source=openfly"])
    assert recipe.data.config.root == "here"


@pytest.mark.parametrize("name", list_builtin_recipes())
def test_stored_recipe_round_trips_without_environment_values(name, tmp_path, monkeypatch):
    monkeypatch.setenv("DATA_DIRECTORY", "secret")
    key = "root" if name in ("finetune", "openfly-smol", "openflyv2", "openflyv2-rl", "freefly") else "cache"
    required_overrides = ["data.world={path: a.glb}", "data.landmarks=a.csv"] if name == "site" else []
    required_overrides += [f"start={Path(__file__).parents[1] / 'stored/v1/policy'}"] if name == "finetune" else []
    recipe = load_recipe(name, [f"data.{key}=${{oc.env:DATA_DIRECTORY}}", *required_overrides])
    assert getattr(recipe.data.config, key) == "secret" and "secret" not in recipe.to_yaml()
    (tmp_path / "stored.yaml").write_text(recipe.to_yaml())
    assert load_recipe(str(tmp_path / "stored.yaml")).to_resolved_tree() == recipe.to_resolved_tree()


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("stage.sft.steps=1", 'Did you mean "stages"'),
        ("stages.sft.optimiser.lrr=1", 'Did you mean "stages.sft.optimiser.lr"'),
        ("heads.flow.widht=1", 'Did you mean "heads.flow.width"'),
        ("heads.flwo.width=1", 'Did you mean "flow"'),
        ("trunk.lora.rnak=1", "trunk.lora.rnak"),
        ("heads.groundng=null", "no such section exists"),
        ("data.episodes=many", "data.episodes.*many"),
        ("data.episodes=0", "episodes is 0"),
        ("stages.sft.optimiser.lr=.nan", "lr is nan"),
        ("waypoints.execute=13", "more than the horizon"),
        ("observation.order=backwards", "instruction_first"),
        ("observation.image_size=64", "image_size"),
        ("eval.splits=unseen", "eval.splits"),
        ("data.source=openfly", "data.root needs a value"),
        ("data.source=nowhere:Reader", "cannot be imported"),
        ("data.source=os:getcwd", "Config"),
        ("data.cache=${oc.env:NOT_SET_ANYWHERE}", "NOT_SET_ANYWHERE"),
        ("trunk=smolvlm", "expected a mapping"),
        ("stages.sft=null", "stages is empty"),
        ("seed", "KEY=VALUE"),
    ],
)
def test_invalid_override_error_names_cause(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("demo", [override])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("extends: recipe.yaml", "extends itself"),
        ("extends: dmeo", '"demo"'),
        ("a: [", "not valid YAML"),
        ("- a", "mapping"),
        ("3", "mapping"),
        ("seed: 1\nseed: 2", "duplicate"),
    ],
)
def test_invalid_recipe_file_error_names_cause(tmp_path, text, message):
    (tmp_path / "recipe.yaml").write_text(text)
    with pytest.raises(UserError, match=message):
        load_recipe(str(tmp_path / "recipe.yaml"))


def test_recipe_with_byte_order_mark_and_crlf_loads(tmp_path):
    (tmp_path / "Recipe.YAML").write_bytes(b"\xef\xbb\xbfextends: demo\r\n\r\nseed: 4\r\n")
    assert (
        load_recipe(str(tmp_path / "Recipe.YAML")).to_resolved_tree()
        == load_recipe("demo", ["seed=4"]).to_resolved_tree()
    )


def iter_keys(tree, prefix=""):
    for key, value in tree.items():
        yield prefix + key
        if isinstance(value, dict):
            yield from iter_keys(value, f"{prefix}{key}.")


@pytest.mark.parametrize(
    "value", ["null", "-1", "1.5", "true", "word", "[]", "[1, [2]]", "[null]", "{a: 1}", "???", "${", "''"]
)
@settings(max_examples=30)
@given(st.sampled_from(list(iter_keys(yaml.safe_load(load_recipe("demo").to_yaml())))))
def test_any_value_at_any_key_loads_or_raises_user_error(value, key):
    try:
        recipe = load_recipe("demo", [f"{key}={value}"])
    except UserError as error:
        assert len(str(error).splitlines()) == 1
    else:
        assert yaml.safe_load(recipe.to_yaml()) == recipe.to_resolved_tree()


@pytest.mark.parametrize(
    "override",
    [
        "data.root=" + "[" * 2000,
        "a." * 2000 + "a=1",
        "data.root=" + "${" * 2000 + "a" + "}" * 2000,
        "data.root=caf\udce9",
    ],
    ids=["value", "key", "reference", "surrogate"],
)
def test_pathological_override_is_rejected(override):
    with pytest.raises(UserError, match=r"nested|recursion|U\+DCE9"):
        load_data_recipe({"data": {"source": "flights", "root": "here"}}, [override])
