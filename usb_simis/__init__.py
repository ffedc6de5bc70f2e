"""Long-tailed semi-supervised learning for USB (semilearn)."""

from importlib import import_module
from typing import TYPE_CHECKING

from ._autoload import install as _install
from .errors import InputError, TrainingError
from .logs import install_console_handler as _install_console_handler
from .registry import register_dataset, register_net
from .threads import set_default_wait_policy as _set_default_wait_policy

if TYPE_CHECKING:
    from .api import Model, Prediction, load, predict, train

__all__ = [
    "InputError",
    "Model",
    "Prediction",
    "TrainingError",
    "load",
    "predict",
    "register_dataset",
    "register_net",
    "train",
]


def __getattr__(name: str) -> object:
    """Import the API on first use: it needs torch, which `usb-simis --help` should not wait for."""
    if name not in __all__:
        raise AttributeError(f"module 'usb_simis' has no attribute '{name}'")
    return getattr(import_module(".api", __name__), name)


def __dir__() -> list[str]:
    return __all__


_set_default_wait_policy()
_install_console_handler()
# A process that was running during `pip install`, such as a notebook's, has not read the .pth file.
_install()
