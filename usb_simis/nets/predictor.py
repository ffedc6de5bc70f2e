"""The one formula from a net's outputs to a model's logits, for training, evaluation, prediction and export."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn

from ..functional.prototypes import Prototypes


class PrototypeBlend(nn.Module):
    """Interpolates between a net's logits and the cosines of its features to class prototypes.

    `buffers` are the fields of `Prototypes`, whose directions are scaled to logits, and the cosines' `weight`. Model
    files store them under these names.
    """

    centre: Tensor
    whitening: Tensor
    directions: Tensor
    weight: Tensor

    def __init__(self, **buffers: Tensor) -> None:
        super().__init__()
        for name in (*Prototypes._fields, "weight"):
            self.register_buffer(name, buffers[name])

    def forward(self, logits: Tensor, features: Tensor) -> Tensor:
        """Return the blend of (N, K) `logits` and the cosines of (N, D) `features`."""
        cosines = Prototypes(self.centre, self.whitening, self.directions).compute_cosines(features)
        return logits + self.weight * (cosines - logits)


class Predictor(nn.Module):
    """A trained model, reduced to the parts that predict. Model files store its state dict.

    Args:
        net: A net with USB's interface.
        head: A layer on the net's features that replaces the net's own logits, or None.
        blend: Prototypes to blend those logits with, or None.
        offset: (K,) values that are then added.
        frozen_weight: The ensemble weight of a frozen model's logits, where those are given.
    """

    offset: Tensor

    def __init__(
        self,
        net: nn.Module,
        head: nn.Module | None,
        blend: PrototypeBlend | None,
        offset: Tensor,
        frozen_weight: float | None = None,
    ) -> None:
        super().__init__()
        self.net, self.head, self.blend, self.frozen_weight = net, head, blend, frozen_weight or 0
        self.register_buffer("offset", offset)

    @classmethod
    def from_weights(cls, net: nn.Module, weights: dict[str, Tensor], frozen_weight: float | None) -> Predictor:
        """Return the predictor around `net` whose state dict is `weights`, and which has `frozen_weight`."""
        head = None
        if "head.weight" in weights:
            head = nn.Linear(weights["head.weight"].shape[1], len(weights["head.weight"]))
        blend = {name.removeprefix("blend."): weights[name] for name in weights if name.startswith("blend.")}
        offset = torch.empty_like(weights["offset"])
        predictor = cls(net, head, PrototypeBlend(**blend) if blend else None, offset, frozen_weight)
        predictor.load_state_dict(weights)
        return predictor.eval()

    def compute_logits(self, outputs: Mapping[str, Tensor], frozen_logits: Tensor | None = None) -> Tensor:
        """Return the (N, K) logits for the net's `outputs`, in an ensemble with any `frozen_logits`."""
        logits = outputs["logits"] if self.head is None else self.head(outputs["feat"])
        return self.adjust_logits(logits if self.blend is None else self.blend(logits, outputs["feat"]), frozen_logits)

    def adjust_logits(self, logits: Tensor, frozen_logits: Tensor | None) -> Tensor:
        """Add the offset to `logits`, and form the ensemble with any `frozen_logits`."""
        logits = logits + self.offset
        return logits if frozen_logits is None else torch.lerp(logits, frozen_logits, self.frozen_weight)
