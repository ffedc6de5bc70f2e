"""Finds the features that an algorithm's step has computed, so that they need no second pass."""

from typing import Self

import torch
from torch import Tensor, nn

_SAMPLE_STRIDE = 37  # A search first compares only every so many values of each item.


class FeatureCapture:
    """A context manager that keeps the input and the features of each call of `net`."""

    def __init__(self, net: nn.Module) -> None:
        self.net = net
        self.calls: list[tuple[object, Tensor]] = []

    def __enter__(self) -> Self:
        self.handle = self.net.register_forward_hook(self._record_call, with_kwargs=True)
        return self

    def __exit__(self, *_: object) -> None:
        self.handle.remove()

    def _record_call(
        self,
        _: nn.Module,
        arguments: tuple[object, ...],
        options: dict[str, object],
        outputs: Tensor | dict[str, Tensor],
    ) -> None:
        if arguments and (isinstance(outputs, dict) or options.get("only_feat")):
            self.calls.append((arguments[0], outputs["feat"] if isinstance(outputs, dict) else outputs))

    def find_features(self, batch: object, needs_gradients: bool = False) -> Tensor | None:
        """Return the features of `batch`, whether it went through the net alone or within a larger batch.

        Returns None if it did not, or if `needs_gradients` and they have none.
        """
        for inputs, features in self.calls:
            if needs_gradients and not features.requires_grad and features is not inputs:
                continue
            if inputs is batch:
                return features
            if isinstance(inputs, Tensor) and isinstance(batch, Tensor) and inputs.shape[1:] == batch.shape[1:]:
                is_equal = inputs.flatten(1)[:, ::_SAMPLE_STRIDE] == batch[0].flatten()[::_SAMPLE_STRIDE]
                for start in is_equal.all(1).nonzero()[:, 0].tolist():
                    if torch.equal(inputs[start : start + len(batch)], batch):
                        return features[start : start + len(batch)]
        return None
