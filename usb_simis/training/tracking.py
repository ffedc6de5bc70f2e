"""Opens a run's wandb run and TensorBoard writer."""

import os
import re
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from semilearn.core.utils import TBLog

from ..errors import InputError
from ..runs.directory import RunDirectory
from ..settings.yaml_files import SettingsDict

if TYPE_CHECKING:
    from wandb import Run

_FORBIDDEN_IN_PROJECT = re.compile(r"[/\\#?%:]")
_MAX_PROJECT_LENGTH = 128


def start_wandb_run(directory: RunDirectory, settings: SettingsDict, run_id: str) -> Run:
    """Start or resume the run `run_id` with `settings`, in `WANDB_PROJECT` or a project named after `directory`."""
    import wandb

    default_project = _FORBIDDEN_IN_PROJECT.sub("_", directory.path.resolve().parent.name)[:_MAX_PROJECT_LENGTH]
    names = {"project": os.environ.get("WANDB_PROJECT") or default_project or None, "name": settings["save_name"]}
    try:
        return wandb.init(**names, id=run_id, config=settings, dir=directory.path, resume="allow")
    except (wandb.Error, ValueError) as error:
        raise InputError(f"use_wandb: {error}. Run `wandb login`, or set WANDB_MODE=offline") from None


def rewind_tensorboard(tb_log: TBLog, rows: Iterable[Mapping[str, float]], step: int) -> None:
    """Make `tb_log` discard its events from `step` on, and then log again the `rows` of metrics.jsonl at `step`."""
    tb_log.writer.close()
    tb_log.writer.purge_step = step  # It applies when the writer next opens a file.
    for row in rows:
        if row["step"] == step:
            tb_log.update({key: value for key, value in row.items() if key != "step"}, step)
