"""Commands never overwrite files that they did not write."""

import runpy
from dataclasses import replace

import pytest
import typer

from flyvla.config.schema import load_data_recipe
from flyvla.datamodules.arrow_store import read_episodes, write_episodes

SMALL_DATA_OVERRIDES = ["data.episodes=1", "data.cities=1"]


def test_inspect_overwrites_only_its_generated_page(run_cli, tmp_path):
    page = tmp_path / "index.html"
    for _ in range(2):
        run_cli("data", "inspect", "demo", *SMALL_DATA_OVERRIDES, "--out", page)
    page.write_text("<title>flyvla: my notes</title>")
    assert "left as it is" in run_cli("data", "inspect", "demo", *SMALL_DATA_OVERRIDES, "--out", page, status=2)
    assert page.read_text() == "<title>flyvla: my notes</title>"


def test_generate_overwrites_only_generated_episodes(run_cli, tmp_path):
    output_directory = tmp_path / "d[" / "old]"
    for _ in range(2):
        assert str(output_directory) in run_cli("data", "generate", *SMALL_DATA_OVERRIDES, "--out", output_directory)
    (episode,) = load_data_recipe("demo", SMALL_DATA_OVERRIDES).data.build().filmed("train", 1, 0)
    write_episodes(output_directory, [replace(episode, id="imported", route=(), landmarks=())])
    assert "left as it is" in run_cli("data", "generate", *SMALL_DATA_OVERRIDES, "--out", output_directory, status=2)
    assert [episode.id for episode in read_episodes(output_directory).episodes] == ["imported"]


def test_film_flight_example_does_not_overwrite_existing_file(tmp_path):
    (tmp_path / "existing.webp").touch()
    with pytest.raises(typer.BadParameter, match="exists"):
        runpy.run_path("examples/film_flight.py")["main"](tmp_path / "policy", tmp_path / "existing.webp")


def test_argument_with_lone_surrogate_is_rejected(run_cli, tmp_path):
    assert "U+DCE9" in run_cli("data", "generate", *SMALL_DATA_OVERRIDES, "--out", tmp_path / "caf\udce9", status=2)
    assert list(tmp_path.iterdir()) == []
