"""The base classes of methods and of their stateful hooks."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING, ClassVar, get_args

from semilearn.algorithms.utils import SSL_Argument
from semilearn.core import AlgorithmBase
from semilearn.core.hooks import Hook

from ..settings.schema import MethodSettings
from ..settings.traits import AlgorithmTraits
from .types import StateDict

# A run puts ManagedAlgorithm after all of USB's algorithms. As a real base class, it could come before them.
if TYPE_CHECKING:
    from .base import ManagedAlgorithm

    MethodBase = ManagedAlgorithm
else:
    MethodBase = AlgorithmBase


class Method[SettingsT: MethodSettings](MethodBase):
    """The first base class of a method, before any of USB's. A run that names such a method is a managed run.

    The method has the attributes of `ManagedAlgorithm`, and may override its methods.

    Attributes:
        settings_class: The schema of the method's own settings. `Method[MySettings]` sets it.
        settings: The validated values of those settings.
        traits: The method's properties. If it is not set, they are derived from the base classes.
    """

    settings_class: ClassVar[type[MethodSettings]] = MethodSettings
    settings: SettingsT
    traits: ClassVar[AlgorithmTraits]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for base in vars(cls).get("__orig_bases__", ()):
            for argument in get_args(base):
                if isinstance(argument, type) and issubclass(argument, MethodSettings):
                    cls.settings_class = argument

    @classmethod
    def get_argument(cls) -> list[SSL_Argument]:
        """Return the flags that USB's train.py accepts for this method."""
        fields = build_settings_class(cls).model_fields
        return [*(SSL_Argument(f"--{name}", str, fields[name].default) for name in fields), *super().get_argument()]


def build_settings_class(algorithm_class: type) -> type[MethodSettings]:
    """Return one schema with the settings of every `Method` that `algorithm_class` derives from."""
    schemas = dict.fromkeys(vars(base).get("settings_class", MethodSettings) for base in algorithm_class.__mro__)
    leaves = [schema for schema in schemas if not any(schema in other.__mro__[1:] for other in schemas)]
    return leaves[0] if len(leaves) == 1 else type("CombinedSettings", tuple(leaves), {})


class StatefulHook[AlgorithmT: AlgorithmBase](Hook, ABC):
    """A hook whose state is saved in checkpoints, under the name that it is registered with (by default, its class's).

    A managed run does not resume from one of its checkpoints that lacks this name.

    Attributes:
        affects_prediction: Whether the state is restored with the best checkpoint's weights, before they are saved.
    """

    affects_prediction = True

    @abstractmethod
    def state_dict(self, algorithm: AlgorithmT) -> StateDict:
        """Return the hook's state in the run of `algorithm`: tensors, NumPy arrays, and plain values and containers."""

    @abstractmethod
    def load_state_dict(self, algorithm: AlgorithmT, state: StateDict) -> None:
        """Restore the `state` that `state_dict` returned for `algorithm`. Its tensors are on the CPU."""
