"""Reads images and labels, splits them, and loads batches from one shared image store."""

from . import annotations
from .builtin import digits, syn_ce
from .source import Part, Source

# Importing the three modules registers their datasets.
__all__ = ["Part", "Source", "annotations", "digits", "syn_ce"]
