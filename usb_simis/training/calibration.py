"""Calibrates the saved model's confidence. Test images and hidden labels take no part."""

from typing import Literal, NamedTuple

import torch
from torch import Tensor

from ..data.splitting import Indices, Split
from ..frozen.prototype_model import FrozenModel
from ..functional.calibration import compute_confidence, fit_temperature, match_temperature
from .encoding import select_evenly_spaced_indices
from .labeled_logits import LabeledLogits

_MAX_REFERENCE_IMAGES = 10_000


class Calibration(NamedTuple):
    """The `temperature` that divides the logits, and the `source` it was fitted on. review.json stores both."""

    temperature: float = 1.0
    source: Literal["val", "cross_validated"] | None = None


def select_reference_images(split: Split) -> Indices:
    """Return the images of `split` that represent those the model is for: the unlabeled ones, if there are any."""
    return split.unlabeled_only if len(split.unlabeled_only) else split.labeled


def calibrate_model(
    validation: LabeledLogits | None, frozen: FrozenModel | None, image_logits: Tensor | None
) -> Calibration:
    """Calibrate on the `validation` logits and labels, or through the `frozen` model if it has scored more labels.

    `image_logits` has the saved model's logits for each image of the frozen model's split.
    """
    scored_count = int(frozen.folds.is_scored.sum()) if frozen else 0
    if validation is not None and len(validation.labels) >= scored_count:
        return Calibration(fit_temperature(*map(torch.from_numpy, validation)), "val")
    if not scored_count or frozen is None or image_logits is None:
        return Calibration()
    # The saved model has seen every label, so only the frozen model has out-of-fold predictions to calibrate on.
    indices = select_reference_images(frozen.split)
    indices = indices[select_evenly_spaced_indices(len(indices), _MAX_REFERENCE_IMAGES)]
    logits = frozen.scale * frozen.validated_prototypes.compute_cosines(frozen.embedder(indices))
    confidence = compute_confidence(logits, fit_temperature(*frozen.get_scored_outputs()))
    return Calibration(match_temperature(image_logits[indices], confidence), "cross_validated")
