"""Validates a run's merged settings, and decides those that depend on the net and the hardware."""

from argparse import Namespace
from dataclasses import dataclass

import torch

from ..errors import InputError
from ..nets.acceleration import should_compile
from ..nets.devices import has_bfloat16, select_device
from ..nets.factory import TIMM_PREFIX
from ..registry import DATASETS
from ..runs.directory import get_run_directory
from ..settings.schema import LAUNCH_KEYS, Settings
from ..settings.traits import combine_traits, get_method_name
from ..settings.validation import reject_unknown_keys, validate_settings
from ..settings.yaml_files import SettingsDict, merge_settings
from ..text import expand_path
from .auto_values import AUTO, AUTO_KEYS, compute_auto_values
from .class_traits import find_algorithm_classes, get_class_traits
from .data.sources import SourceReader
from .merging import UNLIMITED_STEPS
from .method_settings import list_known_keys, validate_method_settings
from .migration import read_resumed_values
from .net_setup import TEXT_AND_AUDIO_NETS

_USB_CLASS_COUNTS = {"cifar100": 100, "food101": 101, "imagenet127": 127}


@dataclass(frozen=True)
class RunConfig:
    """A run before its data is loaded.

    Attributes:
        settings: The common settings. Only `num_classes`, `symmetry` and `frozen_weight` may still depend on the data.
        method_values: The values of the settings that the run's algorithms declare.
        source_reader: Has the dataset's source, if that was read to decide an `auto` value.
        request: The content of request.json, for a run that the command or the Python API starts.
    """

    settings: Settings
    method_values: SettingsDict
    source_reader: SourceReader
    request: SettingsDict | None = None

    @property
    def values(self) -> SettingsDict:
        """Every setting of the run."""
        return self.method_values | self.settings.model_dump()

    @property
    def saved_settings(self) -> SettingsDict:
        """The settings that train the same run again."""
        return {key: value for key, value in sorted(self.values.items()) if key not in LAUNCH_KEYS}


def resolve_settings(
    values: SettingsDict, source_reader: SourceReader | None = None, continues_run: bool = False
) -> RunConfig:
    """Return the run that the merged `values` describe. `source_reader` may already have its dataset.

    If `resume` or `continues_run` is set, a run that exists keeps its `auto` values and its versions.

    Raises:
        InputError: A key is unknown, or a value is invalid.
    """
    reject_unknown_keys(values, list_known_keys())
    if str(values.get("clip") or 0) not in ("0", "0.0"):
        raise InputError("USB never reads the key 'clip'; set 'clip_grad'")
    auto_keys = [key for key in AUTO_KEYS if values.get(key) == AUTO]
    placeholders = {"num_train_iter": UNLIMITED_STEPS} if "num_train_iter" in auto_keys else {}
    settings = validate_settings(Settings, {key: values[key] for key in values if key not in auto_keys} | placeholders)

    classes, method_values = find_algorithm_classes(settings), SettingsDict()
    traits = combine_traits(get_class_traits(algorithm, name) for name, algorithm in classes.items())
    for method_settings in validate_method_settings(classes.values(), values):
        traits = method_settings.adjust_traits(traits)
        method_values |= method_settings.model_dump()
    if settings.imb_algorithm and not traits.supports_imb_algorithm:
        raise InputError(
            f"algorithm={settings.algorithm!r} samples its own batches, so it cannot be combined with "
            f"imb_algorithm={settings.imb_algorithm!r}. For clusters with that method, use fixmatch_foc"
        )
    settings = settings.with_traits(traits)
    device = _select_run_device(settings)
    redeclared = {key: value for key, value in method_values.items() if key in Settings.model_fields}
    settings = settings.model_copy(update=_decide_defaults(settings, device) | redeclared)
    settings = settings.model_copy(update=_build_paths(settings, method_values))

    source_reader = source_reader or SourceReader()
    if settings.resume or continues_run:
        resumed_values = read_resumed_values(get_run_directory(settings), settings, auto_keys)
        settings = settings.model_copy(update=resumed_values)
        auto_keys = [key for key in auto_keys if key not in resumed_values]
    settings = settings.model_copy(update=compute_auto_values(settings, auto_keys, source_reader, device))
    if settings.compile is None:
        can_compile = settings.fast and _has_fixed_shapes(settings)
        can_compile = can_compile and not (settings.freeze_backbone or traits.has_cluster_heads)
        is_compiled = can_compile and should_compile(settings.num_train_iter, device)
        settings = settings.model_copy(update={"compile": is_compiled})
    return RunConfig(settings, method_values, source_reader)


def resolve_namespace(args: Namespace) -> RunConfig:
    """Resolve USB's `args`, which a user may have made by hand or changed since `get_config`."""
    known_keys = list_known_keys()
    return resolve_settings(merge_settings([{key: value for key, value in vars(args).items() if key in known_keys}]))


def select_usb_schedule(values: SettingsDict) -> str:
    """Return the `lr_schedule` that USB uses for `values`: constant for most imbalanced algorithms, else cosine."""
    dataset, is_vit = str(values.get("dataset")), "vit" in str(values.get("net"))
    is_vit_benchmark = is_vit and dataset in ("cifar100", "food101", "semi_aves", "semi_aves_out")
    has_decay = dataset.startswith("imagenet") or is_vit_benchmark or not values.get("imb_algorithm")
    return "cosine" if has_decay else "constant"


def _has_fixed_shapes(settings: Settings) -> bool:
    """Batches of text and of audio differ in length."""
    return not settings.net.startswith(TEXT_AND_AUDIO_NETS)


def _select_run_device(settings: Settings) -> torch.device:
    device = select_device(settings.device, settings.gpu)
    if settings.world_size > 1 and device.type == "mps":
        raise InputError(f"device={settings.device} supports only one process")
    if settings.world_size > 1 and device.type == "cpu" and torch.cuda.is_available():
        raise InputError("device=cpu with several processes: also hide the GPUs, with an empty CUDA_VISIBLE_DEVICES")
    return device


def _decide_defaults(settings: Settings, device: torch.device) -> SettingsDict:
    is_registered, has_fixed_shapes, traits = settings.dataset in DATASETS, _has_fixed_shapes(settings), settings.traits
    defaults = {
        "amp": settings.fast and (device.type == "cuda" or has_bfloat16(device)),
        "use_cat": has_fixed_shapes,
        "detach_weak": settings.use_cat is None and traits.supports_detached_weak_view is True,
        "lr_schedule": select_usb_schedule(settings.model_dump()),
        "use_pretrain": bool(settings.pretrain_path) or settings.net.startswith(TIMM_PREFIX),
        "symmetry": "none" if is_registered else "mirror",
        "num_labels": None if is_registered else 400,
        "num_classes": None if is_registered else _USB_CLASS_COUNTS.get(settings.dataset, 10),
    }
    changes: SettingsDict = {key: value for key, value in defaults.items() if getattr(settings, key) is None}
    has_fast_step = settings.fast and has_fixed_shapes
    if settings.freeze_backbone or not has_fast_step or traits.supports_detached_weak_view is False:
        changes["detach_weak"] = False
    # A graph contains neither the loss scaling of float16 nor the gradient reduction of several processes.
    can_graph = has_fast_step and settings.world_size == 1 and (settings.amp is False or has_bfloat16(device))
    changes["cuda_graph"] = settings.cuda_graph and can_graph and traits.supports_cuda_graphs
    if settings.world_size == 1 and (device.type != "cuda" or torch.cuda.device_count() <= 1):
        changes["multiprocessing_distributed"] = False  # One spawned process would do the same work, more slowly.
    if device.type != "cuda":
        changes["gpu"] = None
    elif settings.gpu is None and settings.world_size == 1:
        changes["gpu"] = 0
    return changes


def _build_paths(settings: Settings, method_values: SettingsDict) -> SettingsDict:
    """Name the run, and make its inputs absolute, so that the saved settings are valid in any working directory."""
    paths: SettingsDict = {
        "data_dir": _make_absolute(settings.data_dir),
        "extra_labels": list(map(_make_absolute, settings.extra_labels)),
        "save_dir": str(expand_path(settings.save_dir)),
        "save_name": settings.save_name or _build_run_name(settings, method_values),
    }
    for key in ("pretrain_path", "frozen_path"):
        if (path := getattr(settings, key)) and "://" not in path:
            paths[key] = _make_absolute(path)
    return paths


def _make_absolute(path: str) -> str:
    return str(expand_path(path).absolute())


def _build_run_name(settings: Settings, method_values: SettingsDict) -> str:
    method = settings.imb_algorithm and get_method_name(settings.model_dump() | method_values)
    sizes = settings.num_labels and f"{settings.num_labels}_{settings.lb_imb_ratio:g}_{settings.ulb_imb_ratio:g}"
    return "_".join(filter(None, [settings.algorithm, method, settings.dataset, sizes or None, f"seed{settings.seed}"]))
