"""A managed run under USB's unmodified train.py, whose parser and `main` cannot be changed."""

import re
import sys
from argparse import Namespace
from collections.abc import Callable
from types import TracebackType
from typing import Any

import torch.distributed as dist
from semilearn import get_config
from torch.multiprocessing.spawn import ProcessExitedException, ProcessRaisedException

from .. import errors
from ..distributed import read_torchrun_settings
from ..runs.directory import get_run_directory
from ..settings.schema import Settings
from ..settings.yaml_files import SettingsDict, locate_config, merge_settings, read_yaml
from ..training.checkpoints import check_run_directory
from ..training.data.builder import check_dataset_name
from ..training.merging import add_implied_overrides, combine_settings, is_managed
from ..training.migration import read_config_sources
from ..training.resolution import resolve_settings
from .patching import wrap_function

_SHORT_FLAGS = {
    "sn": "save_name",
    "o": "overwrite",
    "nl": "num_labels",
    "bsz": "batch_size",
    "alg": "algorithm",
    "imb_alg": "imb_algorithm",
    "ds": "dataset",
    "nc": "num_classes",
    "du": "dist_url",
}


def _read_cli_overrides(args: Namespace) -> SettingsDict:
    """Return the parsed values of the flags that are on the command line, without the parser's defaults."""
    overrides: SettingsDict = {}
    for argument in sys.argv[1:]:
        flag = argument.partition("=")[0].lstrip("-").replace("-", "_")
        if argument.startswith("--"):
            # argparse also accepts a prefix of a flag's name.
            keys = [flag] if flag in args else [name for name in vars(args) if name.startswith(flag)]
        else:
            keys = [_SHORT_FLAGS[flag]] if argument.startswith("-") and flag in _SHORT_FLAGS else []
        overrides |= {key: getattr(args, key) for key in keys if len(keys) == 1 and key in args}
    return overrides


def _read_script_values(args: Namespace) -> SettingsDict:
    """Return what another script has put into `args`. As in USB, the file overrides it."""
    defaults = vars(get_config({}))
    return {
        key: value for key, value in vars(args).items() if key in Settings.model_fields and value != defaults.get(key)
    }


def configure_managed_run(args: Namespace, yml: str) -> bool:
    """If the file `yml` and the flags describe a managed run, fill `args` from them and return True."""
    overrides, torchrun_settings = _read_cli_overrides(args), read_torchrun_settings()
    previous_hook, sys.excepthook = sys.excepthook, _exit_with_message
    if not is_managed(merge_settings([read_yaml(locate_config(yml)) if yml else {}, overrides])):
        sys.excepthook = previous_hook
        return False
    if torchrun_settings:
        wrap_function(dist, "init_process_group", "train.py gives each of torchrun's processes another port")(
            _init_from_environment
        )
    sources = [_read_script_values(args), *(read_config_sources(locate_config(yml)) if yml else [])]
    config = resolve_settings(combine_settings([*sources, add_implied_overrides(overrides) | torchrun_settings]))
    settings = config.settings
    check_dataset_name(settings.dataset)
    if settings.num_train_iter % settings.epoch:
        raise errors.InputError(
            f"train.py needs num_train_iter ({settings.num_train_iter}) to divide by epoch ({settings.epoch})"
        )
    checkpoint_path = check_run_directory(settings)
    vars(args).update(config.values)
    # The directory has been checked. train.py rejects any that exists unless `overwrite` is set, and then deletes it
    # if `resume is False`, which 0 is not.
    args.overwrite, args.resume = True, checkpoint_path is not None or 0
    args.load_path = str(checkpoint_path or get_run_directory(settings).path)
    return True


def _init_from_environment(original: Callable[..., None], **kwargs: Any) -> None:
    original(**kwargs | {"init_method": "env://"})


def _exit_with_message(error_type: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
    if isinstance(error, ProcessRaisedException):  # It has only the text of the spawned process's traceback.
        match = re.search(r"^usb_simis\.errors\.(\w+): (.*)", str(error), re.MULTILINE | re.DOTALL)
        error = getattr(errors, match[1])(match[2].strip()) if match else error
    if isinstance(error, ProcessExitedException):
        error = errors.TrainingError(f"{error}. Continue from the last checkpoint with --resume")
    if isinstance(error, errors.InputError | errors.TrainingError | OSError):
        print(f"error: {error}", file=sys.stderr)
        if not hasattr(sys, "ps1"):
            sys.exit(getattr(error, "status", 1))
    elif not isinstance(error, KeyboardInterrupt):
        sys.__excepthook__(error_type, error, traceback)
