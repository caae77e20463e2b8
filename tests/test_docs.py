"""Check the manual: links, source paths, recipe keys, the API reference, and examples at a reduced size."""

import ast
import importlib
import inspect
import json
import re
import shlex
import subprocess
from importlib.util import find_spec
from pathlib import Path

import pytest
import typer
from PIL import Image

import flyvla
from flyvla.cli import app
from flyvla.config.schema import load_recipe

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]
# Tracing takes most of a minute, and other tests export the same graphs as these pages.
PAGES_WITHOUT_EXPORT = ("getting-started.md", "heads.md")
# For each recipe, the prefixes of the size overrides that it does not accept.
UNSUPPORTED_OVERRIDES = {
    "campus.yaml": ("data.cities",),
    "mixed.yaml": ("data.",),
    "finetune": ("data.", "observation."),
}

parametrize_pages = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def list_anchors(page):
    """Return the anchors that GitHub generates for the headings of `page`."""
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def list_api_entries():
    """Return a (module name, expression) pair for each name in the first column of the API reference."""
    entries = []
    module_name = None
    for line in (ROOT / "docs" / "api.md").read_text().splitlines():
        if heading := re.fullmatch(r"### `([\w.]+)`", line):
            module_name = heading[1]
        elif line.startswith("| `"):
            entries += [(module_name, expression) for expression in re.findall(r"`([^`]+)`", line.split("|")[1])]
    return entries


def select_size_overrides(arguments, overrides):
    """Return the `overrides` that the recipe named in `arguments` accepts."""
    recipe_names = UNSUPPORTED_OVERRIDES.keys() & arguments
    prefixes = tuple(prefix for name in recipe_names for prefix in UNSUPPORTED_OVERRIDES[name])
    return [override for override in overrides if not override.startswith(prefixes)]


def parse_command(name, arguments):
    """Parse `flyvla NAME ARGUMENTS` without running it."""
    typer.main.get_command(app).commands[name].make_context(name, arguments)


def parse_shell_block(block):
    """Parse the flyvla commands of an `sh` block. They need hardware or never return, so they are not run."""
    for program, name, *arguments in map(shlex.split, block.splitlines()):
        if program in ("torchrun", "srun"):
            program, name, *arguments = arguments[arguments.index("flyvla") :]
        if program == "flyvla":
            parse_command(name, arguments)


@pytest.fixture
def example_directory(
    trained_policy,
    bundle,
    v2_policy,
    freefly_policy,
    freefly_bundle,
    write_openfly,
    write_site,
    write_flights,
    tmp_path,
    monkeypatch,
):
    """Change to a temporary directory that contains the input files of the manual's examples."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    Path("examples").symlink_to(ROOT / "examples")
    Path("runs/demo").mkdir(parents=True)
    Path("runs/demo/policy").symlink_to(trained_policy)
    Path("runs/demo/bundle").symlink_to(bundle)
    Path("runs/openflyv2-nano").symlink_to(v2_policy.parent)
    Path("runs/freefly-nano").mkdir()
    Path("runs/freefly-nano/policy").symlink_to(freefly_policy)
    Path("runs/freefly-nano/bundle").symlink_to(freefly_bundle)
    (vqa_records,) = re.findall(r"```jsonl\n(.*?)```", (ROOT / "docs" / "questions.md").read_text(), re.DOTALL)
    Path("pairs.jsonl").write_text(vqa_records)
    Image.effect_noise((160, 90), 60).save("frame.png")
    record = {"image_path": "env_airsim_16/a", "gpt_instruction": "Go.", "action": [1, 0], "index_list": ["0", "1"]}
    record |= {"pos": [[0, 0, 9], [3, 0, 9]], "yaw": [0, 0]}
    write_openfly(Path("OpenFly"), [record], [Path("frame.png").read_bytes()], "parquet")
    write_site(tmp_path)
    write_flights(Path("flights"), ["ash", "elm", "oak"])
    Path("flights.jsonl").write_text(json.dumps({"id": "env_airsim_16/a", "poses": [[0, 0, 9, 0]], "stopped": True}))


@pytest.fixture
def run_console_block(run_cli, small_overrides, v2_overrides):
    """Return a function that runs the commands of a `console` block at a reduced size."""

    def run_block(block, page):
        for program, *arguments in map(shlex.split, block.splitlines()):
            if program == "make":
                subprocess.run(["make", "--dry-run", *arguments], cwd=ROOT, check=True, capture_output=True)
            elif arguments[:2] == ["train", "openfly-smol"]:
                run_cli(*arguments, "trunk={name: nano, lora: null}", "stages.sft={steps: 1, batch_size: 2}")
            elif "--dry-run" in arguments:
                run_cli(*arguments, *v2_overrides)
            elif arguments[0] == "export" and page.name in PAGES_WITHOUT_EXPORT:
                parse_command("export", arguments[1:])
                Path(arguments[arguments.index("--out") + 1]).symlink_to(Path("runs/demo/bundle").resolve())
            elif arguments[0] == "engine" and not find_spec("tensorrt_rtx"):
                pytest.skip("tensorrt-rtx has no wheel for this platform")
            elif arguments[0] == "eval":
                run_cli(*arguments, "eval.episodes=2")
            elif {"train", "generate"} & set(arguments):
                run_cli(*arguments, *select_size_overrides(arguments, small_overrides))
            else:
                run_cli(*arguments)

    return run_block


@pytest.fixture
def small_python_recipes(small_overrides, freefly_overrides, monkeypatch):
    """Make `flyvla.load_recipe` reduce its recipe's size. Validation stays on, because the examples read it."""
    size_overrides = {
        "demo": [
            *(override for override in small_overrides if not override.startswith("stages.sft.held_out")),
            "stages.sft.held_out={samples: 4, episodes: 0}",
        ],
        "freefly-nano": [*freefly_overrides, "stages.grpo.held_out.episodes=2"],
    }

    def load_small_recipe(name, overrides=()):
        return load_recipe(name, [*size_overrides[name], *overrides])

    monkeypatch.setitem(vars(flyvla), "load_recipe", load_small_recipe)


@parametrize_pages
def test_examples_run(page, example_directory, run_console_block, small_python_recipes, teacher, limit_rollout_steps):
    # A page's Python blocks share their variables.
    namespace = {}
    text = page.read_text().replace("localhost:8000", f"127.0.0.1:{teacher.server_port}")
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "python":
            exec(block, namespace)
        elif language == "yaml":
            # The first line is a comment with the file name.
            Path(block.split()[1]).write_text(block)
        elif language == "sh":
            parse_shell_block(block)
        elif language == "console":
            run_console_block(block, page)


@parametrize_pages
def test_links_resolve(page):
    broken_links = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in list_anchors(target)):
            broken_links.append(f"{path}#{anchor}")
    assert broken_links == []


@parametrize_pages
def test_cited_source_paths_exist(page):
    paths = re.findall(r"`((?:flyvla|heads|datamodules|export|benchmarks|recipes|tests)/[\w/.]+)`", page.read_text())
    # results.md cites this file of another repository.
    assert {path for path in paths if not (ROOT / path).exists()} <= {"tests/data/delft.json"}


@pytest.mark.parametrize(("module_name", "expression"), list_api_entries())
def test_api_reference_matches_source(module_name, expression):
    name, parenthesis, _ = expression.partition("(")
    *class_names, attribute_name = name.split(".")
    owner = importlib.import_module(module_name)
    for class_name in class_names:
        owner = getattr(owner, class_name)
    # A dataclass field without a default is only an annotation of its class.
    assert attribute_name in {*dir(owner), *inspect.get_annotations(owner)}
    if not parenthesis:
        return

    call = ast.parse(expression, mode="eval").body
    documented_names = [argument.id for argument in call.args] + [keyword.arg for keyword in call.keywords]
    parameters = dict(inspect.signature(getattr(owner, attribute_name)).parameters)
    parameters.pop("self", None)
    assert list(parameters)[: len(documented_names)] == documented_names
    for keyword in call.keywords:
        assert parameters[keyword.arg].default == ast.literal_eval(keyword.value), keyword.arg
    for omitted_name in parameters.keys() - documented_names:
        assert parameters[omitted_name].default is not inspect.Parameter.empty, f"{omitted_name} is required"


@pytest.mark.parametrize(
    ("recipe_name", "overrides"),
    [
        ("openflyv2-smol", ["eval.judge={url: 'http://localhost/v1', model: any}"]),
        ("openflyv2", ["data.root=."]),
        ("openflyv2-rl", ["data.root=."]),
        ("freefly", ["data.root=.", "stages.grpo.held_out={}"]),
        ("openfly-smol", ["data.root=.", "questions={source: files, splits: {}}"]),
        ("site", ["data.world.path=a.glb", "data.landmarks=a.csv"]),
        ("demo", ["data={source: uav_flow, root: ., length: m, y: left}"]),
    ],
)
def test_recipe_keys_are_documented(recipe_name, overrides):
    code_spans = re.findall(r"`[^`\n]+`", "".join(map(Path.read_text, PAGES)))
    documented_words = set(re.findall(r"\w+", " ".join(code_spans)))
    recipe_keys = set(re.findall(r"(\w+):\s", load_recipe(recipe_name, overrides).to_yaml()))
    assert recipe_keys - documented_words == set()
