"""Replays an algorithm's `train_step` and backward pass as one CUDA graph, checked against the eager step."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import wraps
from typing import NamedTuple

import torch
from torch import Tensor

from ..scoped_patch import patch_temporarily
from .base import ManagedAlgorithm
from .types import LogDict, StepOutput

_WARMUP_STEPS = 3
_VERIFIED_REPLAYS = 2  # The second one has another batch than the capture, so it detects a constant input.
_TOLERANCE = 0.05  # Relative. Reductions in bfloat16 are not deterministic on a GPU.

type Batch = dict[str, Tensor]


class StepResult(NamedTuple):
    """A step's `loss`, the `gradients` of the parameters, and its `log_dict`."""

    loss: Tensor
    gradients: Sequence[Tensor | None]
    log_dict: LogDict


def compute_relative_error(actual: StepResult, expected: StepResult) -> float:
    """Return the larger relative error of `actual` from `expected`: that of the loss, or of all gradients."""

    def flatten_gradients(result: StepResult) -> Tensor:
        return torch.cat([gradient.flatten() for gradient in result.gradients if gradient is not None])

    pairs = (actual.loss, expected.loss), (flatten_gradients(actual), flatten_gradients(expected))
    return float(torch.stack([(first - second).norm() / (second.norm() + 1e-6) for first, second in pairs]).max())


class GraphedStep:
    """Replaces `algorithm.train_step`. The optimizer, the scheduler and the EMA stay outside the graph."""

    def __init__(self, algorithm: ManagedAlgorithm) -> None:
        self.algorithm = algorithm
        self.train_step: Callable[..., StepOutput] = algorithm.train_step
        self.parameters = [parameter for parameter in algorithm.model.parameters() if parameter.requires_grad]
        self.inputs: Batch = {}
        self.first_graphed_step = algorithm.it + _WARMUP_STEPS
        self.captured_epoch: int | None = None
        self.replay_count = 0
        self.has_failed = False

    def stage_inputs(self, batch: Batch) -> Batch:
        """Copy `batch` into the tensors that the graph reads, and return those."""
        self.inputs = self.inputs or {name: torch.empty_like(tensor) for name, tensor in batch.items()}
        return {name: self.inputs[name].copy_(tensor) for name, tensor in batch.items()}

    def __call__(self, **batch: Tensor) -> StepOutput:
        if self.has_failed or self.algorithm.it < self.first_graphed_step:
            return self.train_step(**batch)
        if self.captured_epoch == self.algorithm.epoch and self.replay_count >= _VERIFIED_REPLAYS:
            self.graph.replay()
        elif not self._replay_and_verify(batch):
            return self.train_step(**batch)
        self.replay_count += 1
        for parameter, gradient in zip(self.parameters, self.result.gradients, strict=True):
            parameter.grad = gradient
        # The loss is a leaf tensor, so the backward call of USB's ParamUpdateHook changes no gradient.
        return {"loss": self.result.loss.detach().requires_grad_()}, dict(self.result.log_dict)

    def _replay_and_verify(self, batch: Batch) -> bool:
        """Return whether a replay matches the eager step. If it does not, its side effects are reverted."""
        restore_state = self._save_state()
        try:
            with _forbid_synchronization():
                expected = self._compute_step(batch)
            restore_state()
            if self.captured_epoch != self.algorithm.epoch:  # Hooks rebind their tensors between epochs.
                self._capture_graph(batch)
            self.graph.replay()
            if not (error := compute_relative_error(self.result, expected)) <= _TOLERANCE:
                raise RuntimeError(f"the replay differs from the eager step by a relative error of {error:.2g}")
        except (RuntimeError, TypeError) as error:
            restore_state()
            self.has_failed = True
            self.algorithm.logger.warning("Continuing without cuda_graph at step %d: %s", self.algorithm.it, error)
        return not self.has_failed

    def _capture_graph(self, batch: Batch) -> None:
        self.graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(self.graph, stream=torch.cuda.current_stream()):
            self.result = self._compute_step(batch)
        self.captured_epoch, self.replay_count = self.algorithm.epoch, 0

    def _compute_step(self, batch: Batch) -> StepResult:
        # USB calls `item` only to fill `log_dict`, whose values are read at log steps.
        with patch_temporarily(Tensor, item=Tensor.detach):
            out_dict, log_dict = self.train_step(**batch)
        gradients = torch.autograd.grad(out_dict["loss"], self.parameters, allow_unused=True)
        # A fused optimizer needs each gradient in the memory format of its parameter.
        aligned = [
            gradient
            if gradient is None or gradient.stride() == parameter.stride()
            else torch.empty_like(parameter).copy_(gradient)
            for gradient, parameter in zip(gradients, self.parameters, strict=True)
        ]
        return StepResult(out_dict["loss"].detach(), aligned, log_dict)

    def _save_state(self) -> Callable[[], None]:
        """Return a function that restores everything that one step changes in place."""
        tensors = [*self.algorithm.model.buffers(), *self.algorithm.list_step_state()]
        copies, random_state = [tensor.clone() for tensor in tensors], torch.cuda.get_rng_state()

        def restore_state() -> None:
            for tensor, copy in zip(tensors, copies, strict=True):
                tensor.data.copy_(copy)
            torch.cuda.set_rng_state(random_state)

        return restore_state


@contextmanager
def _forbid_synchronization() -> Iterator[None]:
    """Raise on a device synchronization here, where it is recoverable, and not during the capture."""
    previous_mode = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(previous_mode)


@contextmanager
def enable_graphed_step(algorithm: ManagedAlgorithm) -> Iterator[None]:
    """Run the block on a stream that can be captured, with `algorithm.train_step` replaced by a `GraphedStep`."""
    step = GraphedStep(algorithm)
    # USB fills a batch from the signature of `train_step`.
    train_step = wraps(step.train_step)(lambda **batch: step(**batch))
    torch.cuda.synchronize()
    try:
        with (
            torch.cuda.stream(torch.cuda.Stream()),
            patch_temporarily(algorithm, train_step=train_step, stage_inputs=step.stage_inputs),
        ):
            yield
    finally:
        torch.cuda.synchronize()
