"""Loads the plugin, after `import semilearn`."""

import os
from functools import cache


@cache
def load_plugin() -> None:
    """Patch USB and register the plugin's names. With USB_SIMIS=repairs in the environment, apply only the fixes."""
    from .compatibility import usb_fixes

    usb_fixes.apply_patches()
    if os.environ.get("USB_SIMIS") != "repairs":
        from ..registry import import_plugins
        from . import dispatch

        dispatch.apply_patches()
        list(import_plugins())
