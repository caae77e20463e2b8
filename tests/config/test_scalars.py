from dataclasses import dataclass, field
from typing import Any

import pytest
from hypothesis import given
from hypothesis import strategies as st

from flyvla.config.loader import apply_overrides, resolve_interpolations
from flyvla.config.registry import parse_config
from flyvla.config.schema import load_data_recipe, load_recipe
from flyvla.training.run_record import RunRecord

NUMBER_LIKE = ["010", "2024_05", "no", "on", "true", "True", "1.10", "1e3", "12:30", "0x1F", "+5", "5", "1.0e-05"]
OTHER_TEXT = ["2024-05-01", "2024-13-45", "0x_", "="]
FLIGHTS_RECIPE = {"data": {"source": "flights", "root": "here"}}


@dataclass
class Schema:
    text: str | None = None
    count: int = 0
    rate: float = 0.0
    enabled: bool = False
    by_name: dict[str, list[str]] = field(default_factory=dict)
    untyped: Any = None


def parse_overrides(*overrides):
    return parse_config(Schema, resolve_interpolations(apply_overrides({}, overrides)), "")


@pytest.mark.parametrize("text", NUMBER_LIKE + OTHER_TEXT)
def test_string_fields_preserve_source_text_in_files_and_stored_recipes(text, tmp_path):
    (tmp_path / "recipe.yaml").write_text(
        f"extends: demo\ndata:\n  source: openfly\n  root: {text}\n  scenes: [{text}]\n"
        f"  worlds:\n    {text}: {{type: mesh, path: {text}, scale: 1.50, up: [0, 0, 1.00]}}\n"
    )
    recipe = load_recipe(str(tmp_path / "recipe.yaml"))
    (tmp_path / "stored.yaml").write_text(recipe.to_yaml())
    for config in (recipe.data.config, load_recipe(str(tmp_path / "stored.yaml")).data.config):
        assert (config.root, config.scenes) == (text, [text])
        assert config.worlds == {text: {"type": "mesh", "path": text, "scale": 1.5, "up": [0, 0, 1.0]}}


@pytest.mark.parametrize(
    "text", [*NUMBER_LIKE, *OTHER_TEXT, "site #2", "#2", "a: b", "- a", "*a", "&a b", "!a", "@a", "%a", "|", "d[/old]"]
)
def test_string_fields_preserve_source_text_in_overrides(text):
    assert load_data_recipe(FLIGHTS_RECIPE, [f"data.root={text}"]).data.config.root == text


def test_mixture_sources_preserve_source_text():
    source = "{source: flights, root: 2024_05, worlds: {1.10: {type: mesh, path: no, up: z}}}"
    overrides = [f"data.sources={{010: {source}}}", "data.weights={010: 1.50}"]
    config = load_data_recipe({"data": {"source": "mix"}}, overrides).data.config
    assert config.weights == {"010": 1.5}
    assert config.sources["010"]["root"] == "2024_05"
    assert config.sources["010"]["worlds"] == {"1.10": {"type": "mesh", "path": "no", "up": "z"}}


def test_source_text_is_preserved_alongside_interpolation(tmp_path, monkeypatch):
    monkeypatch.setenv("SCENE", "park")
    overrides = ["data={source: openfly, root: 010, cache: '${data.root}/cache', scenes: [1.10, '${oc.env:SCENE}']}"]
    (tmp_path / "stored.yaml").write_text(load_recipe("demo", overrides).to_yaml())
    config = load_recipe(str(tmp_path / "stored.yaml")).data.config
    assert (config.cache, config.scenes) == ("010/cache", ["1.10", "park"])


@pytest.mark.parametrize(
    ("key", "text", "expected"),
    [
        ("count", "1_000", 1000),
        ("count", "0x10", 16),
        ("count", " 3 ", 3),
        ("rate", "1e-4", 1e-4),
        ("rate", "1.e3", 1000.0),
        ("rate", ".50", 0.5),
        ("rate", ".inf", float("inf")),
        ("enabled", "yes", True),
        ("untyped", "{a: 1.50, b: off, c: [1e3]}", {"a": 1.5, "b": False, "c": [1000.0]}),
        ("text", "null", None),
        ("text", "", None),
        ("text", "'null'", "null"),
        ("by_name", "{5: [010], on: [no]}", {"5": ["010"], "on": ["no"]}),
    ],
)
def test_value_is_parsed_by_field_type(key, text, expected):
    assert getattr(parse_overrides(f"{key}={text}"), key) == expected


@given(st.text("0123456789_.:-+exobnN #", min_size=1, max_size=6).filter(str.strip))
def test_any_number_like_override_preserves_source_text(text):
    assert parse_overrides(f"text={text}").text == text


@pytest.mark.parametrize("text", ["010", "2024_05", "no", "true", "1.10", "1e3", "12:30", "5"])
def test_flight_names_and_start_preserve_source_text(text, tmp_path):
    data = f"data={{source: flights, root: here, exclude: [{text}], held_out: {{val: 0.10, unseen: [{text}]}}}}"
    recipe = load_recipe("demo", [data, f"start={text}", "seed=1_000"])
    (tmp_path / "stored.yaml").write_text(recipe.to_yaml())
    for loaded in (recipe, load_recipe(str(tmp_path / "stored.yaml"))):
        assert (loaded.start, loaded.seed) == (text, 1000)
        assert loaded.data.config.exclude == [text]
        assert loaded.data.config.held_out == {"val": 0.1, "unseen": [text]}


def test_exclude_file_name_preserves_source_text():
    assert load_recipe("demo", ["data={source: flights, root: here, exclude: 010}"]).data.config.exclude == "010"


def test_flight_name_stored_as_number_is_not_a_recipe_change():
    recipe = load_recipe("demo", ["data={source: flights, root: here, held_out: {val: [8]}}"])
    record = RunRecord.create(recipe, data="", start=None)
    record.settings["data"]["held_out"]["val"] = [8]
    assert record.find_changes(recipe, unfinished_stages=["sft"]) == []


def test_number_like_start_directory_preserves_source_text():
    assert load_recipe("demo", ["start=2024_05"]).start == "2024_05"
