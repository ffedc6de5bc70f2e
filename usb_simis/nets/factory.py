"""Builds a net from its name."""

import inspect
from collections.abc import Callable
from functools import partial

from torch import nn

from ..errors import InputError, build_unknown_name_error
from ..registry import NETS, USB_NETS, import_plugins

TIMM_PREFIX = "timm/"
_IMAGENET_NORMALIZATION = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))


def is_plugin_net(name: str) -> bool:
    """Return whether `name` is registered with `register_net` or names a timm model."""
    return name in NETS or name.startswith(TIMM_PREFIX)


def find_builder(name: str) -> Callable[..., nn.Module]:
    """Return the builder of the net `name`, importing plugins until one registers it, or raise InputError."""
    if name.startswith(TIMM_PREFIX):
        from .timm_nets import build_timm_net

        return partial(build_timm_net, name.removeprefix(TIMM_PREFIX))
    plugins = import_plugins()
    while name not in NETS and name not in USB_NETS:
        if next(plugins, None) is None:
            raise build_unknown_name_error("net", name, [*NETS, *USB_NETS, f"{TIMM_PREFIX}<name>"])
    return NETS.get(name) or USB_NETS[name]


def build_net(
    name: str, num_classes: int, pretrained: bool = False, pretrained_path: str | None = None, img_size: int = 224
) -> nn.Module:
    """Build the net `name` for `num_classes`, with any of `pretrained`, `pretrained_path` and `img_size` it takes."""
    builder = find_builder(name)
    options = {"pretrained": pretrained, "pretrained_path": pretrained_path, "img_size": img_size}
    parameters = inspect.signature(builder).parameters
    if pretrained and "pretrained" not in parameters:
        raise InputError(f"use_pretrain is set, and the builder of net '{name}' takes no `pretrained` argument")
    return builder(num_classes=num_classes, **{key: value for key, value in options.items() if key in parameters})


def migrate_format_1_net_name(name: str) -> str:
    """Return the name of the net that `name` built in format 1, where the number after @ was a feature index."""
    if not (name.startswith(TIMM_PREFIX) and name.partition("@")[2].isdecimal()):
        return name
    from .timm_nets import get_first_stage_number

    model_name, _, index = name.removeprefix(TIMM_PREFIX).partition("@")
    return f"{TIMM_PREFIX}{model_name}@{int(index) + get_first_stage_number(model_name)}"


def get_normalization(name: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the mean and the standard deviation by channel with which the input of the net `name` is normalized."""
    if not name.startswith(TIMM_PREFIX):
        return _IMAGENET_NORMALIZATION
    from . import timm_nets

    return timm_nets.get_normalization(name.removeprefix(TIMM_PREFIX))
