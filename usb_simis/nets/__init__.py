"""Nets with USB's interface, their cluster heads, and their acceleration."""

from . import small_cnn
from .classifier import Classifier, NetOutput

__all__ = ["Classifier", "NetOutput", "small_cnn"]
