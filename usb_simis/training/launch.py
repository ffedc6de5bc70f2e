"""Starts a run from the command line or the Python API."""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from semilearn.core.utils import misc

from ..distributed import read_torchrun_settings
from ..errors import InputError
from ..nets.factory import TIMM_PREFIX
from ..runs.directory import CONFIG, RunDirectory
from ..settings.schema import FOLDER_DATASET, Settings
from ..settings.traits import get_builtin_traits
from ..settings.yaml_files import SettingsDict, list_presets, locate_config, merge_settings, read_settings_sources
from ..text import expand_path
from .builder import build_algorithm
from .checkpoints import check_run_directory
from .data.builder import check_dataset_name
from .data.sources import SourceReader
from .merging import add_implied_overrides, combine_settings, is_enabled, select_method
from .migration import read_config_sources
from .resolution import RunConfig, resolve_settings, select_usb_schedule
from .rounds import Request, extend_request, join_label_tables, list_earlier_tables, load_previous_request
from .signals import translate_errors

DEFAULT_METHOD = "simis_plus"
_COLLECTIVE_TIMEOUT = timedelta(hours=2)  # One rank may decode or write the report for all.


def configure_run(
    config: str | None = None,
    keys: SettingsDict | None = None,
    data: Path | None = None,
    method: str | None = None,
    out: Path | None = None,
    labels: Sequence[Path] = (),
    from_run: Path | None = None,
    source_reader: SourceReader | None = None,
    continues_run: bool = False,
) -> RunConfig:
    """Return the run that the arguments of `usb-simis train` describe, and check that it can start.

    Args:
        config: A YAML file or a preset. It overrides the settings of a resumed run and of `from_run`.
        keys: The settings on the command line, which override `config`.
        data: A directory of images, or a table.
        method: The name of an `algorithm` or an `imb_algorithm`.
        out: The run directory.
        labels: Label tables, which apply after any that the settings name, or that a run which wrote them read.
        from_run: An earlier run, whose data, settings and label tables are the starting point.
        source_reader: A reader to share with other runs on the same data.
        continues_run: Whether a run in `out` keeps its `auto` values even without `resume`.
    """
    overrides = ({} if data is None else {"dataset": FOLDER_DATASET, "data_dir": str(data)}) | (keys or {})
    request = Request(read_config_sources(locate_config(config)) if config else [], overrides, method)
    if from_run is not None:
        request = extend_request(load_previous_request(expand_path(from_run)), request)
    sources, overrides, method = request
    if labels:
        merged = merge_settings([*sources, overrides])
        earlier = [path for table in labels for path in list_earlier_tables(table, str(merged.get("data_dir")))]
        overrides["extra_labels"] = join_label_tables(earlier, merged.get("extra_labels"), labels)
    if out is not None:
        out = expand_path(out).resolve()
        overrides = {"save_dir": str(out.parent), "save_name": out.name} | overrides
        if is_enabled(overrides, "resume") and (out / CONFIG).is_file():
            sources = [*read_config_sources(out / CONFIG), *sources]
    overrides = add_implied_overrides(overrides)
    has_own_data = data is not None or (from_run is not None and overrides["dataset"] == FOLDER_DATASET)
    if has_own_data and not any("net" in source for source in sources):
        sources = [*_read_default_preset(merge_settings([*sources, overrides]), method), *sources]
    if not sources and "dataset" not in overrides:
        raise InputError(
            "name what to train on: --data with a directory or a table, a YAML file, or a preset such as demo"
        )

    values = combine_settings([*sources, overrides])
    # The schedule is decided before the method, so that every method gets the same one.
    schedule = {"lr_schedule": values.get("lr_schedule") or select_usb_schedule(values)}
    if method is None and not merge_settings([*sources, overrides]).keys() & {"algorithm", "imb_algorithm"}:
        method = DEFAULT_METHOD
    if method is not None:
        sources = [{key: value for key, value in source.items() if key != "simis_la"} for source in sources]
        values = combine_settings([*sources, select_method(method, overrides) | overrides])
    torchrun_settings = read_torchrun_settings()
    values |= schedule | {"multiprocessing_distributed": False} | torchrun_settings
    run_config = replace(resolve_settings(values, source_reader, continues_run), request=request._asdict())
    settings = run_config.settings
    check_dataset_name(settings.dataset)
    if (settings.world_size != 1 or settings.distributed) and not torchrun_settings:
        raise InputError("world_size: start several processes with torchrun --nproc-per-node N -m usb_simis train")
    check_run_directory(settings)
    return run_config


def _read_default_preset(values: SettingsDict, method: str | None) -> list[SettingsDict]:
    """Return `pretrained`, unless `values` or `method` call for another. Its own method is left out."""
    has_clusters = any(get_builtin_traits(str(name)).has_cluster_heads for name in (method, values.get("algorithm")))
    if is_enabled({"freeze_backbone": has_clusters and "net" not in values} | values, "freeze_backbone"):
        name = "frozen"
    else:
        name = "pretrained" if str(values.get("net", TIMM_PREFIX)).startswith(TIMM_PREFIX) else "scratch"
    sources = read_settings_sources(list_presets()[name])
    return [{key: value for key, value in source.items() if key != "imb_algorithm"} for source in sources]


def run_training(config: RunConfig) -> RunDirectory | None:
    """Train the run `config`. Returns its directory on rank 0, and None on the other ranks."""
    torch.backends.cudnn.benchmark = True
    # USB prints its messages, and standard output is for results.
    with contextlib.redirect_stdout(sys.stderr), _open_process_group(config.settings):
        algorithm = build_algorithm(config)
        algorithm.model = misc.send_model_cuda(algorithm.args, algorithm.model)
        algorithm.ema_model = misc.send_model_cuda(algorithm.args, algorithm.ema_model)
        algorithm.train()
        if hasattr(algorithm, "finetune"):
            algorithm.finetune()
        context = algorithm.distributed_context
        with translate_errors(algorithm.run_directory, context.is_distributed):
            context.barrier()
    return algorithm.run_directory if context.is_main_process else None


@contextlib.contextmanager
def _open_process_group(settings: Settings) -> Iterator[None]:
    if not settings.distributed or dist.is_initialized():
        yield
        return
    if settings.gpu is not None:
        torch.cuda.set_device(settings.gpu)
    dist.init_process_group(settings.dist_backend, timeout=_COLLECTIVE_TIMEOUT)
    try:
        yield
    finally:
        dist.destroy_process_group()
