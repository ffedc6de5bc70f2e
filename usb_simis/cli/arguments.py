"""The arguments and options that several commands have in common, and the parsing of KEY=VALUE arguments."""

from collections.abc import Sequence
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from ..settings.yaml_files import SettingsDict

_DATA_HELP = "A directory of images, or a table."

RunArgument = Annotated[Path, typer.Argument(metavar="RUN", help="A run directory, or its model.safetensors.")]
DataArgument = Annotated[Path, typer.Argument(metavar="DATA", help=_DATA_HELP)]
InputArgument = Annotated[Path, typer.Argument(metavar="INPUT", help="A directory of images, a table or one image.")]
AssignmentArguments = Annotated[
    list[str] | None, typer.Argument(metavar="[KEY=VALUE]...", help="Settings that determine how the data is read.")
]
ConfigArguments = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE]...",
        help="A YAML file or a preset (pretrained, frozen, scratch, demo, demo_foc), then settings that override it.",
    ),
]
DataOption = Annotated[Path | None, typer.Option("--data", help=_DATA_HELP)]
LabelsOption = Annotated[
    list[Path] | None, typer.Option("--labels", help="A table of additional or corrected labels. Repeatable.")
]
JSONOption = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]


class OutputFormat(StrEnum):
    """The values of `predict --format`."""

    CSV = "csv"
    ECOTAXA = "ecotaxa"


class ClusterType(StrEnum):
    """The values of `compare --cluster`."""

    SLURM = "slurm"
    LOCAL = "local"


def split_config_argument(arguments: list[str] | None) -> tuple[str | None, list[str]]:
    """Split `[CONFIG] [KEY=VALUE]...` into the config and the assignments. An existing file's name may contain `=`."""
    if arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file()):
        return arguments[0], arguments[1:]
    return None, arguments or []


def parse_settings(assignments: Sequence[str] | None) -> SettingsDict:
    """Return the settings in the KEY=VALUE `assignments`, which Typer passes as None if there are none."""
    from ..settings.yaml_files import parse_assignments

    return parse_assignments(assignments or [])
