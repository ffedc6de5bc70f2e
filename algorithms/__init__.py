"""The methods that this package registers with USB, and their hooks."""

# This imports USB, which loads these modules before any of them is partially imported.
import usb_simis.training  # noqa: F401
