"""The helpers for every process-wide patch of USB or torch. `usb-simis doctor` lists each patch with its reason."""

import sys
from collections.abc import Callable
from functools import wraps
from types import ModuleType
from typing import Any

from semilearn.core.utils import ALGORITHMS

APPLIED_PATCHES: dict[str, str] = {}


def patch_attribute(owner: Any, name: str, value: object, reason: str) -> None:
    """Set the attribute `name` of `owner` to `value`, and record the `reason`.

    USB's modules import functions by name, so each of their references is replaced too.
    """
    original = getattr(owner, name, None)
    setattr(owner, name, value)
    if isinstance(owner, ModuleType) and original is not None:
        for module_name, module in list(sys.modules.items()):
            if module_name.partition(".")[0] == "semilearn" and vars(module).get(name) is original:
                setattr(module, name, value)
    label = f"{owner.__name__}.{name}"
    APPLIED_PATCHES[label] = f"{APPLIED_PATCHES[label]}; {reason}" if label in APPLIED_PATCHES else reason


def wrap_function(owner: object, name: str, reason: str) -> Callable[[Callable[..., Any]], None]:
    """Return a decorator that patches `name` of `owner` for `reason`. Its function gets the original first."""

    def apply_wrapper(wrapper: Callable[..., Any]) -> None:
        original = getattr(owner, name)

        @wraps(original)
        def call_wrapper(*args: object, **kwargs: object) -> object:
            return wrapper(original, *args, **kwargs)

        patch_attribute(owner, name, call_wrapper, reason)

    return apply_wrapper


def observe_base_algorithms(callback: Callable[[str, object], None]) -> None:
    """Call `callback` with the name and class of each base algorithm, and of each one that is registered later."""
    for name in list(ALGORITHMS.keys()):
        callback(name, ALGORITHMS[name])

    @wrap_function(type(ALGORITHMS), "__setitem__", "each new algorithm also gets a <name>_foc")
    def _(original: Callable[..., None], registry: object, name: str | None, algorithm: type) -> None:
        original(registry, name, algorithm)
        if registry is ALGORITHMS:
            callback(name or algorithm.__name__, algorithm)
