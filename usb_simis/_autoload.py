"""Loads the plugin whenever semilearn is imported.

A copy of this file runs at every Python start, so it imports nothing until then.
"""

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class SemilearnFinder:
    """Finds semilearn as Python would, prepares its imports, and loads the plugin after it."""

    loads_usb_simis = True

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        """Return the spec of the module `name` if that is semilearn. `path` and `target` are not used."""
        if name != "semilearn":
            return None
        other_finders = (finder for finder in sys.meta_path if finder is not self and hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, None) for finder in other_finders)), None)
        if spec is None or spec.loader is None:
            return spec
        execute = spec.loader.exec_module

        def execute_with_plugin(module: ModuleType) -> None:
            _alias_timm_helpers()
            sys.modules["aim"] = stub = type(sys)("aim")
            stub.__spec__ = type(spec)("aim", None)  # `find_spec`, which accelerate calls, raises without one.
            stub.Run = _reject_aim  # type: ignore[attr-defined]
            try:
                execute(module)
            finally:
                del sys.modules["aim"]
            _load_plugin()

        spec.loader.exec_module = execute_with_plugin  # type: ignore[method-assign]
        return spec


def _alias_timm_helpers() -> None:
    """GitHub's USB imports a module that timm has moved."""
    from importlib import import_module

    sys.modules.setdefault("timm.models.layers.helpers", import_module("timm.layers.helpers"))


def _reject_aim(**_: object) -> None:
    """USB always imports aim, which it needs for `use_aim` alone. The release that installs here does not import."""
    raise RuntimeError("use_aim: aim has no build for this Python; use use_tensorboard or use_wandb")


def _load_plugin() -> None:
    from importlib import import_module, util

    if util.find_spec("usb_simis") is None:
        print("usb-simis is installed, but its checkout has moved; USB runs without it", file=sys.stderr)
    else:
        import_module("usb_simis.integration.plugin").load_plugin()


def install() -> None:
    """Add the finder, once for both copies of this file."""
    if not any(hasattr(finder, "loads_usb_simis") for finder in sys.meta_path):
        sys.meta_path.insert(0, SemilearnFinder())
        if "semilearn" in sys.modules:
            _load_plugin()
