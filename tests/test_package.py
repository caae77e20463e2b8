import ast
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

from flyvla.config.loader import list_builtin_recipes

ROOT = Path(__file__).parents[1]
MAPPED_DIRECTORIES = ["datamodules", "export", "heads", "recipes"]
# A module may import from its own layer and from those before it. Modules that are not listed are in layer 0.
LAYERS = [{"heads", "datamodules"}, {"evaluation"}, {"export", "stages"}, {"training"}, {"cli", "__main__", "__init__"}]


def iter_source_files(*suffixes):
    """Yield the wheel path and the repository path of each file with one of `suffixes`."""
    for directory in ["flyvla", *MAPPED_DIRECTORIES]:
        for file in (ROOT / directory).rglob("*"):
            if file.suffix in suffixes:
                yield ("" if directory == "flyvla" else "flyvla/") + file.relative_to(ROOT).as_posix(), file


def test_wheel_contains_every_source_file(tmp_path):
    ignore_patterns = shutil.ignore_patterns(".*", "runs", "build", "*.egg-info", "__pycache__")
    shutil.copytree(ROOT, tmp_path / "tree", symlinks=True, ignore=ignore_patterns)
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, tmp_path / "tree"],
        check=True,
        capture_output=True,
    )
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel_paths = {name for name in wheel.namelist() if ".dist-info/" not in name}
    assert wheel_paths == dict(iter_source_files(".py", ".yaml", ".html", ".json", ".typed", ".txt")).keys()


def test_modules_do_not_import_from_higher_layers():
    def get_layer_index(name):
        return next((index for index, names in enumerate(LAYERS, start=1) if name in names), 0)

    for name, file in iter_source_files(".py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("flyvla."):
                assert get_layer_index(node.module.split(".")[1]) <= get_layer_index(Path(name.split("/")[1]).stem), (
                    f"{name} imports {node.module}"
                )


def test_importing_the_package_imports_no_layer():
    """`flyvla/__init__.py` runs before every other module, so it must import its exports lazily."""
    script = "import sys, flyvla; print(*sys.modules)"
    modules = subprocess.run([sys.executable, "-c", script], cwd=ROOT, check=True, capture_output=True, text=True)
    assert {"torch", *(f"flyvla.{name}" for layer in LAYERS for name in layer)}.isdisjoint(modules.stdout.split())


def test_make_help_lists_every_recipe():
    help_words = subprocess.run(["make", "help"], cwd=ROOT, check=True, capture_output=True, text=True).stdout.split()
    assert {"install", "test", *list_builtin_recipes()} <= set(help_words)
