"""Loads a run's data, decides its last settings, and composes its algorithm."""

import logging
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace

import semilearn
from semilearn.core import AlgorithmBase
from semilearn.core.utils import TBLog

from ..distributed import DistributedContext
from ..errors import InputError
from ..logs import PACKAGE_LOGGER
from ..nets.devices import redirect_cuda_calls, select_device
from ..runs.directory import get_run_directory
from ..settings.schema import RunSettings, Settings
from ..settings.traits import SUPERVISED_FALLBACKS, get_base_algorithm_name
from ..settings.validation import validate_settings
from .adapters import list_adapters
from .base import ManagedAlgorithm
from .class_traits import find_algorithm_classes
from .data.builder import RunData, build_placeholder_data, load_data
from .hooks.resume_state import seed_generators
from .lifecycle import RunLifecycle
from .method import Method, build_settings_class
from .resolution import RunConfig, resolve_settings
from .types import NetBuilder


def build_algorithm(
    config: RunConfig,
    net_builder: NetBuilder | None = None,
    tb_log: TBLog | None = None,
    logger: logging.Logger | None = None,
    args: Namespace | None = None,
) -> RunLifecycle:
    """Return the algorithm of the run `config`, ready to train.

    `net_builder`, `tb_log` and `logger` are those of USB's `get_algorithm`. `args` is filled in for USB to read.
    """
    net_builder = net_builder or semilearn.get_net_builder(config.settings.net, False)
    data = load_data(config.settings, config.source_reader) or build_placeholder_data(config.settings)
    config = _apply_supervised_fallback(config, data)
    settings = _finalize_settings(config.settings, data)
    saved_settings = replace(config, settings=settings).saved_settings
    if config.settings.num_classes is None:  # Saving the count that the data has would contradict a new class.
        del saved_settings["num_classes"]
    args = Namespace() if args is None else args
    vars(args).update(config.method_values | settings.model_dump())

    seed_generators(settings.seed)  # The start then depends only on the seed, under every entry point.
    rank, world_size = (settings.rank, settings.world_size) if settings.distributed else (0, 1)
    algorithm_class = compose_algorithm_class(list(find_algorithm_classes(settings).values()))
    # The methods' constructors have USB's signature, and need these attributes.
    algorithm = algorithm_class.__new__(algorithm_class)
    algorithm.run_settings, algorithm.saved_settings, algorithm.request = settings, saved_settings, config.request
    algorithm.run_data, algorithm.run_directory = data, get_run_directory(settings)
    device = select_device(settings.device, settings.gpu)
    algorithm.distributed_context = DistributedContext(rank, world_size, device)
    if isinstance(algorithm, Method):
        algorithm.settings = validate_settings(build_settings_class(algorithm_class), config.values)
    try:
        with redirect_cuda_calls(device):
            RunLifecycle.__init__(algorithm, args, net_builder, tb_log, logger or _create_run_logger(rank))
    except (AssertionError, NotImplementedError) as error:
        names = " over ".join(filter(None, (settings.imb_algorithm, settings.algorithm)))
        raise InputError(f"USB cannot build {names} on net '{settings.net}': {error!r}") from None
    if rank:
        seed_generators(settings.seed + rank)  # Each rank needs its own dropout and MixUp.
    return algorithm


def compose_algorithm_class(classes: Sequence[type[AlgorithmBase]]) -> type[RunLifecycle]:
    """Return a class that runs the algorithm `classes` between `RunLifecycle` and `ManagedAlgorithm`."""
    name = "".join(algorithm_class.__name__ for algorithm_class in classes)
    return type(name, (RunLifecycle, *list_adapters(classes), *classes, ManagedAlgorithm), {})


def _create_run_logger(rank: int) -> logging.Logger:
    """The logger is not registered, so that its log.txt gets no other run's messages."""
    logger = logging.Logger(f"{PACKAGE_LOGGER.name}.run", logging.WARNING if rank else logging.INFO)
    logger.parent = PACKAGE_LOGGER
    return logger


def _apply_supervised_fallback(config: RunConfig, data: RunData) -> RunConfig:
    """Replace a method that needs unlabeled items, if `data` has none, by supervised training."""
    settings, traits = config.settings, config.settings.traits
    if data.has_unlabeled_items or not (
        settings.imb_algorithm or (traits.uses_unlabeled_data and traits.requires_labels)
    ):
        return config
    suffix = settings.algorithm.removeprefix(get_base_algorithm_name(settings.algorithm))
    overrides = {"algorithm": SUPERVISED_FALLBACKS[traits.uses_hidden_labels] + suffix, "imb_algorithm": None}
    return replace(resolve_settings(config.values | overrides), request=config.request)


def _finalize_settings(settings: Settings, data: RunData) -> RunSettings:
    if data.split and 0 in data.split.labeled_counts and settings.traits.requires_all_classes:
        empty_class = data.classes[data.split.labeled_counts.index(0)]
        method = settings.imb_algorithm or settings.algorithm
        raise InputError(f"{method} needs a label in every class, and '{empty_class}' has none")
    values = settings.model_dump() | {"num_classes": len(data.classes)}
    if data.frozen:
        values["symmetry"] = data.frozen.symmetry_result.symmetry
        if settings.frozen_net and settings.frozen_weight is None:
            values["frozen_weight"] = data.frozen.compute_ensemble_weight()
    return validate_settings(RunSettings, values).with_traits(settings.traits)
