"""The API for adding a method from another package. docs/extending.md describes it."""

from .distributed import DistributedContext
from .settings.schema import MethodSettings
from .settings.traits import AlgorithmTraits
from .training.method import Method, StatefulHook
from .training.metrics_logger import MetricsLogger

__all__ = ["AlgorithmTraits", "DistributedContext", "Method", "MethodSettings", "MetricsLogger", "StatefulHook"]
