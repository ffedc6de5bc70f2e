"""Every process-wide patch of USB and torch, and the entry points from USB into a managed run."""

# This imports USB, which loads the plugin before any module of this package is partially imported.
from .. import training  # noqa: F401
