"""Keeps the final net's outputs for the stored images, which the last head, the metrics and the reports all need."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from .net_setup import move_inputs
from .types import LabeledBatch

_MAX_BYTES = 2**27


class OutputCache:
    """The features and logits of the `image_count` unaugmented images of a store. A count of 0 disables the cache."""

    def __init__(self, image_count: int = 0) -> None:
        self._is_cached = torch.zeros(image_count, dtype=torch.bool)
        self._outputs: dict[str, Tensor] = {}
        self._checksums = torch.zeros(0)

    @property
    def is_enabled(self) -> bool:
        """Whether outputs are kept."""
        return len(self._is_cached) > 0

    def bind(self, net: nn.Module, device: torch.device) -> Callable[[LabeledBatch], dict[str, Tensor]]:
        """Return a function that runs `net` on a batch, on `device`. The outputs of other weights are discarded."""
        if self.is_enabled:
            checksums = torch.stack([tensor.cpu().double().sum() for tensor in net.state_dict().values()])
            if not torch.equal(checksums, self._checksums):
                self._checksums, self._outputs = checksums, {}
                self._is_cached.fill_(False)

        def compute_outputs(batch: LabeledBatch) -> dict[str, Tensor]:
            indices = batch.get("row") if self.is_enabled else None
            if indices is not None and self._is_cached[indices].all():
                return {key: values[indices].to(device) for key, values in self._outputs.items()}
            outputs: dict[str, Tensor] = net(move_inputs(batch["x_lb"], device))
            if indices is not None:
                self._store_outputs(indices, {key: outputs[key].cpu() for key in ("feat", "logits")})
            return outputs

        return compute_outputs

    def _store_outputs(self, indices: Tensor, outputs: dict[str, Tensor]) -> None:
        image_count = len(self._is_cached)
        if image_count * sum(values[0].nbytes for values in outputs.values()) > _MAX_BYTES:
            return
        for key, values in outputs.items():
            if key not in self._outputs:
                self._outputs[key] = values.new_empty(image_count, *values.shape[1:])
            self._outputs[key][indices] = values
        self._is_cached[indices] = True
