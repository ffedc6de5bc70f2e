"""What a hook may ask of any algorithm, whether or not its run is managed."""

from collections.abc import Mapping
from dataclasses import dataclass

from semilearn.core import AlgorithmBase

from ..distributed import DistributedContext
from ..settings.traits import AlgorithmTraits
from .base import ManagedAlgorithm
from .class_traits import get_class_traits
from .metrics_logger import MetricsLogger, flatten_metrics


@dataclass(frozen=True)
class _UsbMetricsLogger:
    algorithm: AlgorithmBase

    def log_metrics(self, values: Mapping[str, object], message: str | None = None) -> None:
        if message:
            self.algorithm.print_fn(message)
        if self.algorithm.tb_log is not None:
            self.algorithm.tb_log.update(flatten_metrics(values), self.algorithm.it)


def get_metrics_logger(algorithm: AlgorithmBase) -> MetricsLogger:
    """Return the metrics logger of `algorithm`, or one that writes to USB's own outputs."""
    return algorithm.metrics_logger if isinstance(algorithm, ManagedAlgorithm) else _UsbMetricsLogger(algorithm)


def get_distributed_context(algorithm: AlgorithmBase) -> DistributedContext:
    """Return the position of this process in the run of `algorithm`."""
    rank, world_size = (algorithm.rank, algorithm.world_size) if algorithm.distributed else (0, 1)
    return DistributedContext(rank, world_size, next(algorithm.model.parameters()).device)


def get_traits(algorithm: AlgorithmBase) -> AlgorithmTraits:
    """Return the traits of `algorithm`."""
    return (
        algorithm.run_settings.traits if isinstance(algorithm, ManagedAlgorithm) else get_class_traits(type(algorithm))
    )


def get_class_names(algorithm: AlgorithmBase) -> list[str]:
    """Return the names of the classes of `algorithm`. USB alone knows only their indices."""
    if isinstance(algorithm, ManagedAlgorithm):
        return algorithm.run_data.classes
    return [str(label) for label in range(algorithm.num_classes)]
