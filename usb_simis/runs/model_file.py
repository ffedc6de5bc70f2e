"""Reads and writes model.safetensors: the weights, and the metadata that is needed to use them.

The field names of the metadata classes are stored keys.
"""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Literal

import torch
from pydantic import BaseModel, Field, ValidationError
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from .. import limits
from ..atomic import replace_atomically
from ..errors import InputError
from ..settings.schema import Fit, NetInput, Size
from .directory import FORMAT, MODEL, READABLE_FORMATS

DIGESTS_PREFIX = "digests."  # The prefix of the tensors that list the labeled, unlabeled and validation images.


class Preprocessing(BaseModel):
    """How an image becomes the net's input.

    It is cropped by `margin`, converted by `fit` to a square of `resize` pixels, and normalized with `mean` and `std`.
    The net receives the central `size` pixels or, in an ensemble with a frozen backbone, the whole square resized to
    `size`. `white_level` and `decoder_version` are as in `ResizeSpec`.
    """

    size: Size
    resize: int = Field(ge=1, le=2 * limits.MAX_INPUT_SIZE)
    fit: Fit
    mean: tuple[float, ...] = Field(min_length=3, max_length=3)
    std: tuple[float, ...] = Field(min_length=3, max_length=3)
    margin: tuple[int, ...] = Field(default=(0, 0, 0, 0), min_length=4, max_length=4)
    white_level: float | None = Field(default=None, gt=0)
    decoder_version: int = Field(default=2, ge=1, le=2)


class FrozenMetadata(BaseModel):
    """The frozen backbone `net`, which takes images of `size` pixels, and whose feature cache is named `cache`.

    `weight` is its weight in the ensemble with the trained net, or None if its features are that net's input.
    `feature_version` is the setting of that name.
    """

    net: str
    size: Size
    weight: float | None
    cache: str = Field(pattern="^[0-9a-f]+$")
    feature_version: int = Field(default=1, ge=1, le=2)


class HeadsMetadata(BaseModel):
    """The net's overclustering heads: their `kind`, the numbers of `clusters` and `heads`, and the net's `input`."""

    kind: Literal["foc", "ambiguity"]
    clusters: int = Field(ge=1, le=6 * limits.MAX_CLASSES)
    heads: int = Field(default=1, ge=1, le=100)
    input: NetInput = "rgb"


class ModelMetadata(BaseModel):
    """Everything in a model file but its tensors.

    Attributes:
        net: The name of the trained net.
        method: The name of the training method.
        step: The training step of the weights.
        classes: The class names, in the order of the logits.
        labeled_counts: The number of training labels of each class.
        preprocessing: None for text, audio and the user's own loaders.
        frozen: The frozen backbone, if there is one.
        heads: The overclustering heads, if there are any.
        renamed: For each class that was merged, the class that it was merged into.
        temperature: The divisor that calibrates the final logits.
        format: The file's format version, which is stored separately.
    """

    net: str
    method: str
    step: int
    classes: list[str] = Field(min_length=2, max_length=limits.MAX_CLASSES)
    labeled_counts: list[int]
    preprocessing: Preprocessing | None
    frozen: FrozenMetadata | None = None
    heads: HeadsMetadata | None = None
    renamed: dict[str, str] = {}
    temperature: float = Field(default=1, gt=0)
    format: int = Field(default=FORMAT, exclude=True)


def encode_digests(digests: Iterable[str]) -> Tensor:
    """Return the first 60 bits of each of the hexadecimal `digests`, which is how a model file lists images."""
    return torch.tensor([int(digest[:15], 16) for digest in digests], dtype=torch.int64)


def write_model(path: Path, weights: Mapping[str, Tensor], metadata: ModelMetadata) -> None:
    """Write `weights` and `metadata` to `path` atomically."""
    tensors = {name: tensor.detach().cpu().contiguous().clone() for name, tensor in weights.items()}
    header = {"format": str(FORMAT), "usb_simis": metadata.model_dump_json()}
    with replace_atomically(path) as temporary_path:
        # `save_file` would make the file readable only by its owner.
        temporary_path.write_bytes(save(tensors, metadata=header))


def read_model(model_path: Path) -> tuple[dict[str, Tensor], ModelMetadata]:
    """Return the tensors and the metadata at `model_path`, which is a run directory or a model file.

    Raises `InputError` if the file is missing, corrupt or of an unknown format.
    """
    path = model_path / MODEL if model_path.is_dir() else model_path
    if not path.is_file():
        raise InputError(f"there is no model at {path}")
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            file_format = header.get("format")
            if "usb_simis" in header and file_format not in list(map(str, READABLE_FORMATS)):
                raise InputError(f"{path} has format {file_format}, and this version reads formats 1 to {FORMAT}")
            metadata = ModelMetadata.model_validate_json(header["usb_simis"])
            metadata.format = int(header["format"])
            return {name: file.get_tensor(name) for name in file.keys()}, metadata  # noqa: SIM118 (not a dict)
    except SafetensorError, KeyError, ValidationError:
        raise InputError(f"{path} is corrupt, or is not a usb-simis model file") from None
