"""The entry point of usb-simis, which registers the commands and converts errors to exit statuses."""

import io
import sys

import typer

from ..errors import InputError, TrainingError
from . import commands

app = typer.Typer(
    help="Semi-supervised learning from imbalanced or ambiguous labels, as a plugin for USB.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("train")(commands.train_model)
app.command("compare")(commands.compare_methods)
app.command("check")(commands.check_data)
app.command("predict")(commands.predict_labels)
app.command("evaluate")(commands.evaluate_model)
app.command("cluster")(commands.cluster_images)
app.command("report")(commands.regenerate_report)
app.command("export")(commands.export_model)
app.command("doctor")(commands.check_installation)


def main(arguments: list[str] | None = None) -> None:
    """Run the command in `arguments`, which defaults to `sys.argv[1:]`, and exit with its status."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # The console's encoding may not cover every class name.
    try:
        app(arguments, prog_name="usb-simis")
    except (InputError, TrainingError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(getattr(error, "status", 1))
