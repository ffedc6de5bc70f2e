"""A package that adds a dataset, a net and two methods to USB. See docs/extending.md."""

from . import balanced_head, data_and_net, usb_style

# Importing the modules registers their names.
__all__ = ["balanced_head", "data_and_net", "usb_style"]
