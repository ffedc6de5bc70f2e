"""A net that trains from scratch on a CPU in minutes."""

from itertools import pairwise

from torch import nn

from ..registry import register_net
from .classifier import Classifier

_CHANNELS = (3, 32, 64, 128, 128)


@register_net("small_cnn")
def small_cnn(num_classes: int) -> Classifier:
    """Return four random convolutions with `num_classes` outputs. As in USB, the builder has the name of its net."""
    layers: list[nn.Module] = []
    for stage, (in_channels, out_channels) in enumerate(pairwise(_CHANNELS)):
        layers.append(nn.Conv2d(in_channels, out_channels, 3, padding=1, bias=False))
        if stage < 3:
            layers.append(nn.MaxPool2d(2))  # Before batch norm, which then processes a quarter of the values.
        layers += [nn.BatchNorm2d(out_channels), nn.ReLU(inplace=True)]
    return Classifier(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()), _CHANNELS[-1], num_classes)
