"""Replaces an attribute within one block. Process-wide patches are in `usb_simis.integration`."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def patch_temporarily(owner: object, **attributes: object) -> Iterator[None]:
    """Set the `attributes` of `owner` for the duration of the block."""
    originals = {name: vars(owner)[name] for name in attributes if name in vars(owner)}
    for name, value in attributes.items():
        setattr(owner, name, value)
    try:
        yield
    finally:
        for name in attributes:
            if name in originals:
                setattr(owner, name, originals[name])
            else:
                delattr(owner, name)
