"""The interface through which methods and hooks log."""

from collections.abc import Mapping
from typing import Protocol, SupportsFloat, cast

import numpy as np
from torch import Tensor


class MetricsLogger(Protocol):
    """Sends a run's metrics to its log, metrics.jsonl, TensorBoard and wandb. Only rank 0 writes."""

    def log_metrics(self, values: Mapping[str, object], message: str | None = None) -> None:
        """Record `values` at the current step, and log `message` if there is one.

        A list, array or tensor is recorded as one value for each element, and a value that is not numeric is skipped.
        """


def flatten_metrics(values: Mapping[str, object]) -> dict[str, float]:
    """Return the numbers in `values`. Element `i` of a sequence under `key` gets the key `key/i`."""
    metrics: dict[str, float] = {}
    for key, value in values.items():
        if isinstance(value, Tensor | np.ndarray | np.generic):
            value = value.item() if np.prod(value.shape) == 1 else value.tolist()
        if isinstance(value, list | tuple):
            metrics |= flatten_metrics({f"{key}/{index}": element for index, element in enumerate(value)})
        elif hasattr(value, "__float__"):
            metrics[key] = value if type(value) is int else float(cast(SupportsFloat, value))
    return metrics
