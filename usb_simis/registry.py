"""The datasets and nets that this package and its plugins add to USB's."""

from collections.abc import Callable, Iterator
from typing import Any, overload

from .errors import InputError

type Builder = Callable[..., Any]

DATASETS: dict[str, Builder] = {}
NETS: dict[str, Builder] = {}
USB_NETS: dict[str, Builder] = {}  # Filled when USB is imported.
_BUILTIN_NAMES = ("folder", "digits", "syn_ce", "small_cnn")  # Their modules may be imported after a plugin.


@overload
def register_dataset[F: Builder](name: str) -> Callable[[F], F]: ...
@overload
def register_dataset[F: Builder](name: F) -> F: ...
def register_dataset(name: str | Builder) -> Builder:
    """Register a function from the run's `Settings` to a `Source`, as the dataset `name`.

    Used without an argument, the decorator takes the function's own name. It raises InputError if another module has
    registered the name.
    """
    return _register_builder(DATASETS, name)


@overload
def register_net[F: Builder](name: str) -> Callable[[F], F]: ...
@overload
def register_net[F: Builder](name: F) -> F: ...
def register_net(name: str | Builder) -> Builder:
    """Register a function from `num_classes` to a net with USB's interface, as the net `name`.

    Used without an argument, the decorator takes the function's own name. It raises InputError if another module has
    registered the name.
    """
    return _register_builder(NETS, name)


def _register_builder(registry: dict[str, Builder], name: str | Builder) -> Builder:
    def add_builder(builder: Builder) -> Builder:
        key, module = name if isinstance(name, str) else builder.__name__, getattr(builder, "__module__", None) or ""
        # The same module may register a name again, as a notebook does when a cell is run twice.
        owner = "usb_simis" if key in _BUILTIN_NAMES else getattr(registry.get(key, builder), "__module__", None) or ""
        if module != owner and not module.startswith(f"{owner}."):
            raise InputError(f"the name '{key}' is already registered by {owner}. Choose another name")
        registry[key] = builder
        return builder

    return add_builder if isinstance(name, str) else add_builder(name)


def import_plugins() -> Iterator[str]:
    """Import and yield each module of the entry-point group. The built-in ones come last, as they import USB."""
    from importlib import import_module, metadata

    modules = {entry.module for entry in metadata.entry_points(group="usb_simis.plugins")}
    for module in sorted(modules, key=lambda name: (name.startswith("usb_simis."), name)):
        try:
            import_module(module)
        except Exception as error:
            # One broken package must not stop every USB run on the machine.
            import warnings

            warnings.warn(f"the usb-simis plugin '{module}' did not load: {error!r}", stacklevel=2)
        yield module
