"""The `flyvla` command. Subcommands import their dependencies lazily, so that `--help` starts quickly."""

import sys
from collections.abc import Callable

import typer

from flyvla.cli import deploy, evaluate, export, inference, train
from flyvla.cli.data import data_app
from flyvla.errors import exit_on_user_error, require_valid_unicode

app = typer.Typer(
    help="Train, evaluate and deploy language-guided drone policies.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(data_app, name="data")

COMMANDS: dict[str, Callable[..., None]] = {
    "train": train.train,
    "eval": evaluate.evaluate_policy,
    "predict": inference.predict_waypoints,
    "ask": inference.answer_question,
    "export": export.export_policy,
    "save-trunk": export.export_trunk,
    "engine": deploy.build_engines,
    "verify": deploy.verify_bundle,
    "fly": deploy.fly_instruction,
    "serve": deploy.serve_policy,
    "score": evaluate.score_trajectory_file,
}
for name, command in COMMANDS.items():
    app.command(name)(command)


def main() -> None:
    """Run the CLI. A UserError is printed without a traceback, and the process exits with status 2."""
    # As with `python -m`, recipes may import from the working directory. It comes last, so it shadows no package.
    sys.path.append("")
    with exit_on_user_error():
        for argument in sys.argv[1:]:
            require_valid_unicode(argument, "The argument")
        app()
