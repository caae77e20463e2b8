"""`flyvla data generate`, `import`, `annotate` and `inspect`."""

import shlex
from enum import Enum
from pathlib import Path
from typing import Annotated

import typer

from flyvla.cli.options import EpisodesPath, Overrides, RecipeName, print_json
from flyvla.errors import require

DEFAULT_RECIPE = "demo"
DEFAULT_INSPECTION_PAGE = Path("runs/inspection.html")

data_app = typer.Typer(help="Generate, import, annotate and inspect datasets.", no_args_is_help=True)


class AnnotationTask(str, Enum):
    """The values of `flyvla data annotate --task`."""

    rationales = "rationales"
    instructions = "instructions"
    questions = "questions"


@data_app.command("generate")
def generate_dataset(
    recipe_name: RecipeName = DEFAULT_RECIPE,
    overrides: Overrides = None,
    split: Annotated[
        str, typer.Option(help="The split. All except train use eval.episodes and eval.seed, and need --out.")
    ] = "train",
    output_directory: Annotated[
        Path | None, typer.Option("--out", help="The output directory. Default: the cache that training reads.")
    ] = None,
) -> None:
    """Generate a recipe's episodes in the city or at a site, or render the missing frames of recorded episodes."""
    from flyvla.config.schema import load_data_recipe
    from flyvla.config.start_policy import read_start_cameras
    from flyvla.datamodules.arrow_store import read_episodes
    from flyvla.datamodules.generation.base import GeneratedSource
    from flyvla.datamodules.views import configure_views
    from flyvla.storage.manifest import DATASET

    # If RECIPE is omitted, the parser assigns the first override to `recipe_name`.
    if "=" in recipe_name:
        overrides = [recipe_name, *(overrides or ())]
        recipe_name = DEFAULT_RECIPE
    recipe = load_data_recipe(recipe_name, overrides or ())
    source = recipe.data.build()
    if output_directory is None:
        require(split == "train", f"--split={split} needs --out. Only the train split has a default directory.")
        if isinstance(source, GeneratedSource):
            source.read("train")
            return typer.echo(f"Episodes: {source.cache_directory}")
        configure_views(source, read_start_cameras(recipe.start), recipe.observation.image_size)
        return typer.echo(f"Episodes: {len(source.read('train')):,} have frames")
    require(
        isinstance(source, GeneratedSource),
        f"--out needs a generated source, but data.source is {recipe.data.name}. Use `flyvla data import` instead.",
    )
    split_config = source.config if split == "train" else recipe.eval
    require(
        not DATASET.is_format_directory(output_directory)
        or all(episode.route for episode in read_episodes(output_directory).episodes),
        f"{output_directory} contains imported episodes, and was left as it is. Pass a different --out.",
    )
    source.generate(output_directory, split, split_config.episodes, split_config.seed)
    typer.echo(f"Episodes: {output_directory}")


@data_app.command("import")
def import_dataset(
    recipe_name: RecipeName,
    output_directory: Annotated[
        Path, typer.Option("--out", help="The output directory, which gets one subdirectory per split.")
    ],
    overrides: Overrides = None,
    splits: Annotated[
        list[str] | None, typer.Option("--split", help="A split to import. Repeatable. Default: all splits.")
    ] = None,
    worker_count: Annotated[
        int | None, typer.Option("--jobs", min=1, help="Episodes to convert in parallel. Default: one per CPU core.")
    ] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Overwrite an earlier import of different data.")] = False,
) -> None:
    """Convert a recipe's dataset to memory-mapped Arrow files at observation.image_size. Rerun to resume."""
    from flyvla.config.schema import load_data_recipe
    from flyvla.config.start_policy import read_start_cameras
    from flyvla.datamodules.convert import import_episodes

    recipe = load_data_recipe(recipe_name, overrides or ())
    start_cameras = read_start_cameras(recipe.start)
    scan_results = import_episodes(
        source=recipe.data.build(),
        output_directory=output_directory,
        image_size=recipe.observation.image_size,
        splits=splits or (),
        worker_count=worker_count,
        replace=replace,
        inherited_views=start_cameras,
    )
    for split, scan_result in scan_results.items():
        typer.echo(f"{output_directory / split}: {scan_result.format_summary()}")
    typer.echo(f"To train on this dataset, pass data.source=stored data.root={shlex.quote(str(output_directory))}")


@data_app.command("annotate")
def annotate_dataset(
    recipe_name: RecipeName,
    url: Annotated[str, typer.Option(help="An OpenAI-compatible endpoint. Frames are uploaded to it.")],
    model: Annotated[str, typer.Option(help="The name of the teacher model at the endpoint.")],
    output_path: Annotated[
        Path, typer.Option("--out", help="The JSON Lines output file. A rerun appends the missing annotations.")
    ],
    overrides: Overrides = None,
    task: Annotated[AnnotationTask, typer.Option(help="The type of annotation.")] = AnnotationTask.rationales,
    key_variable: Annotated[
        str | None, typer.Option(help="The environment variable that contains the API key.")
    ] = None,
    concurrency: Annotated[int, typer.Option(min=1, max=256, help="Maximum number of concurrent requests.")] = 8,
    timeout: Annotated[float, typer.Option(help="Request timeout, in seconds.")] = 120.0,
    limit: Annotated[int | None, typer.Option(min=1, help="Maximum number of annotations to request.")] = None,
) -> None:
    """Annotate a recipe's training data with rationales, instructions or VQA pairs from a teacher model."""
    from flyvla.datamodules.reasoning.chat_client import ChatClient, ChatClientConfig

    client_config = ChatClientConfig(
        url=url, model=model, key_variable=key_variable, concurrency=concurrency, timeout=timeout
    )
    # Validate the endpoint options before the slow imports.
    teacher = ChatClient(client_config, "teacher")
    from flyvla.config.schema import load_recipe
    from flyvla.datamodules.reasoning.annotation_job import get_rejected_path, run_annotation_job
    from flyvla.datamodules.reasoning.teacher_prompts import AnnotationConfig
    from flyvla.training.action_scale import resolve_action_scale
    from flyvla.training.text_supervision import TextSupervision

    recipe = load_recipe(recipe_name, overrides or ())
    require(
        recipe.reasoning or task != AnnotationTask.rationales,
        f"--task=rationales needs a dual head, but {recipe_name} has no dual head. Add one, or change --task.",
    )
    source = recipe.data.build()
    recipe = resolve_action_scale(recipe, source)
    config = AnnotationConfig(
        observation=recipe.observation,
        waypoints=recipe.waypoints,
        relabel=recipe.reasoning.relabel if recipe.reasoning else 0,
    )
    episodes, _ = TextSupervision.from_recipe(recipe, source, with_completions=False).read_episodes()
    counts = run_annotation_job(
        teacher=teacher, task=task.value, config=config, episodes=episodes, output_path=output_path, limit=limit
    )
    typer.echo(f"{output_path}: {counts['kept']:,} added, model-labelled. {counts['before']:,} were done before.")
    if counts["rejected"]:
        typer.echo(f"{get_rejected_path(output_path)}: {counts['rejected']:,} rejected. Delete the file to retry them.")


@data_app.command("inspect")
def inspect_dataset(
    episodes_path: EpisodesPath,
    overrides: Overrides = None,
    split: Annotated[
        str | None, typer.Option(help="The split. Default: all splits of a directory, or train for a recipe.")
    ] = None,
    page_path: Annotated[
        Path | None,
        typer.Option("--out", help=f"The HTML page. Default: {DEFAULT_INSPECTION_PAGE}, or no page with --json."),
    ] = None,
    decode_all: Annotated[bool, typer.Option("--decode-all", help="Decode every frame instead of a sample.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON summary that lists every issue.")] = False,
) -> None:
    """Count a dataset's episodes, steps and issues, and draw the target waypoints on sample frames."""
    from flyvla.datamodules.detect_format import open_episodes
    from flyvla.evaluation.reporting.dataset_report import decode_frames, render_inspection, require_replaceable_page
    from flyvla.storage.files import write_text

    require(
        page_path is None or page_path.suffix.lower() == ".html",
        f"--out is {page_path}, expected the name of an .html file.",
    )
    if page_path is None and not as_json:
        page_path = DEFAULT_INSPECTION_PAGE
    if page_path:
        require_replaceable_page(page_path)
    scan_result, waypoint_config = open_episodes(episodes_path, overrides or (), split)
    scan_result, decoded_count = decode_frames(scan_result, decode_all)
    if page_path:
        write_text(page_path, render_inspection(str(episodes_path), scan_result, waypoint_config))
    summary = scan_result.to_dict()
    if as_json:
        return print_json(summary | {"decoded_frames": decoded_count})
    typer.echo(scan_result.format_summary())
    if 0 < decoded_count < summary["frames"]:
        typer.echo(f"Decoded {decoded_count:,} of {summary['frames']:,} frames. Pass --decode-all to decode all.")
    typer.echo(f"Page: {page_path}")
