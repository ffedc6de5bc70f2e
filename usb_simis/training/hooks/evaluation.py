"""What a managed run does after each step: stop on NaN or a signal, log, evaluate and save."""

import math
from collections.abc import Callable

import torch
from semilearn.core.hooks import Hook

from ...errors import TrainingError
from ..base import ManagedAlgorithm
from ..evaluation import compute_evaluation_metrics
from ..metrics_logger import flatten_metrics
from ..signals import DeferredSignals, StopRequested, describe_last_checkpoint
from .metrics import MetricsHook


class EvaluationHook(Hook):
    """Logs through `metrics_hook`, stops on `signals`, and tells `save_run` whether the model is the best so far."""

    def __init__(self, metrics_hook: MetricsHook, signals: DeferredSignals, save_run: Callable[[bool], None]) -> None:
        self.metrics_hook, self.signals, self.save_run = metrics_hook, signals, save_run
        self._is_evaluated = True

    def after_train_step(self, algorithm: ManagedAlgorithm) -> None:
        """Do whatever is due at this step of `algorithm`."""
        self._is_evaluated = self.every_n_iters(algorithm, algorithm.num_eval_iter) or self.is_last_iter(algorithm)
        is_log_step = self._is_evaluated or self.every_n_iters(algorithm, algorithm.num_log_iter)
        is_log_step = is_log_step or self.metrics_hook.is_estimate_due()
        # Reading a tensor synchronizes the device, so a graphed step's losses are checked only at log steps.
        losses = {key: value for key, value in algorithm.log_dict.items() if "loss" in key}
        losses = {key: value for key, value in losses.items() if is_log_step or isinstance(value, float)}
        if not all(map(math.isfinite, flatten_metrics(losses).values())):
            raise _build_divergence_error(algorithm, "the loss is")
        if is_log_step:
            self.metrics_hook.log_step()
        if self._is_evaluated:
            check_weights(algorithm)
            self._evaluate_and_save(algorithm)
        if signal_number := algorithm.distributed_context.all_reduce_max(self.signals.received):
            self.signals.received = signal_number
            raise StopRequested

    def after_run(self, algorithm: ManagedAlgorithm) -> None:
        """Check the final weights of `algorithm`."""
        check_weights(algorithm)
        if not self._is_evaluated:  # A user's loaders ran out before the last step.
            algorithm.before_evaluation()

    def _evaluate_and_save(self, algorithm: ManagedAlgorithm) -> None:
        algorithm.distributed_context.broadcast_buffers(algorithm.model, algorithm.ema_model)
        if self.is_last_iter(algorithm):
            algorithm.enable_output_cache()
        algorithm.before_evaluation()
        is_best = False
        if "eval" in algorithm.loader_dict:
            values = compute_evaluation_metrics(algorithm)
            self.metrics_hook.log_evaluation(values)
            # Only validation images may select the model. A tie goes to the later step.
            is_best = (
                algorithm.run_data.evaluation_split == "val" and values["eval/balanced_acc"] >= algorithm.best_eval_acc
            )
            if is_best:
                algorithm.best_eval_acc, algorithm.best_it = values["eval/balanced_acc"], algorithm.it
        self.save_run(is_best)


def check_weights(algorithm: ManagedAlgorithm) -> None:
    """Raise TrainingError if any weight of `algorithm` is NaN or infinite."""
    tensors = [tensor for tensor in algorithm.model.state_dict().values() if tensor.is_floating_point()]
    if not torch.stack([tensor.isfinite().all() for tensor in tensors]).all():
        raise _build_divergence_error(algorithm, "the weights are")


def _build_divergence_error(algorithm: ManagedAlgorithm, subject: str) -> TrainingError:
    step, checkpoint = algorithm.completed_steps, describe_last_checkpoint(algorithm.run_directory)
    return TrainingError(f"{subject} NaN or infinite at step {step}. {checkpoint}. Try a lower lr, or set clip_grad")
