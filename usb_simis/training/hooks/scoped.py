"""Hooks that attach callbacks to modules for the duration of a run."""

from contextlib import ExitStack
from functools import cached_property, partial

from semilearn.core import AlgorithmBase
from semilearn.core.hooks import Hook
from torch import Tensor, nn

from ...errors import InputError
from ...nets.acceleration import get_weak_view_slice
from ..net_setup import unwrap_model


class ScopedHook(Hook):
    """A hook whose `exit_stack` is closed when the run ends. A managed run closes it after an error too."""

    @cached_property
    def exit_stack(self) -> ExitStack:
        """Takes each `RemovableHandle` and temporary patch of the hook."""
        return ExitStack()

    def before_run(self, algorithm: AlgorithmBase) -> None:
        """Remove anything that an interrupted run of `algorithm` has left attached."""
        self.exit_stack.close()

    def after_run(self, algorithm: AlgorithmBase) -> None:
        """Remove what the hook has attached to `algorithm`."""
        self.exit_stack.close()


class WeakViewGuardHook(ScopedHook):
    """Stops a run in which a user has set `detach_weak`, if its loss turns out to need the weak view's gradients."""

    def before_run(self, algorithm: AlgorithmBase) -> None:
        """Check every backward pass through the model of `algorithm`."""
        super().before_run(algorithm)
        self.exit_stack.enter_context(unwrap_model(algorithm.model).register_forward_hook(_watch_outputs))


def _watch_outputs(model: nn.Module, inputs: tuple[Tensor, ...], outputs: object) -> None:
    if inputs and isinstance(outputs, dict) and (weak_slice := get_weak_view_slice(model, inputs[0])):
        for output in outputs.values():
            if isinstance(output, Tensor) and output.requires_grad and output.shape[:1] == inputs[0].shape[:1]:
                output.register_hook(partial(_reject_gradient, weak_slice))


def _reject_gradient(weak_slice: slice, gradient: Tensor) -> None:
    if gradient[weak_slice].nan_to_num().any():
        raise InputError("detach_weak is set, and this method's loss needs gradients through x_ulb_w. Set it to False")
