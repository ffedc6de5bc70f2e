"""Sends a managed run's metrics to its log, metrics.jsonl, TensorBoard and wandb."""

import logging
import time
import uuid
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from semilearn.core.utils import TBLog

from ...progress import Progress, estimate_remaining_time
from ...runs.directory import LOG, TENSORBOARD
from ..base import ManagedAlgorithm
from ..method import StatefulHook
from ..metrics_logger import flatten_metrics
from ..tracking import rewind_tensorboard, start_wandb_run
from ..types import StateDict

if TYPE_CHECKING:
    from wandb import Run

_FIRST_ESTIMATE_STEPS, _FIRST_ESTIMATE_SECONDS = 20, 10


class _LogFileHandler(logging.FileHandler):
    def handleError(self, record: logging.LogRecord) -> None:
        raise  # On a full disk, logging would print a traceback for each line.


class MetricsHook(StatefulHook[ManagedAlgorithm]):
    """The `MetricsLogger` of `algorithm`, which also times the run and shows its progress."""

    affects_prediction = False

    def __init__(self, algorithm: ManagedAlgorithm) -> None:
        self.algorithm = algorithm
        self._wandb_run: Run | None = None
        self._wandb_id = uuid.uuid4().hex
        self._progress: Progress | None = None
        self.reset_state()

    def reset_state(self) -> None:
        """Start again from step 0."""
        self._metrics_size, self._earlier_seconds, self._start_time = 0, 0.0, time.perf_counter()
        self._first_step: tuple[int, float] | None = None  # It pays for warming up, so estimates start at its end.
        self._has_estimated = False

    def state_dict(self, algorithm: ManagedAlgorithm) -> StateDict:
        """Return where the outputs of `algorithm` continue after a resume."""
        return {"metrics_size": self._metrics_size, "seconds": self.elapsed_seconds, "wandb_id": self._wandb_id}

    def load_state_dict(self, algorithm: ManagedAlgorithm, state: StateDict) -> None:
        """Continue the outputs of `algorithm` from `state`."""
        self._metrics_size, self._earlier_seconds = state["metrics_size"], state["seconds"]
        self._wandb_id = state["wandb_id"]

    @property
    def elapsed_seconds(self) -> float:
        """The duration of the run, over all of its starts."""
        return self._earlier_seconds + time.perf_counter() - self._start_time

    @property
    def _total_steps(self) -> int:
        return getattr(self.algorithm, "num_gens", 1) * self.algorithm.num_train_iter  # CReST has generations.

    @contextmanager
    def open_outputs(self, is_new_run: bool) -> Iterator[None]:
        """Open the run's outputs for the block. If `is_new_run`, any run in the directory first moves to a backup."""
        algorithm, directory = self.algorithm, self.algorithm.run_directory
        self._start_time, backup, first_step = time.perf_counter(), None, algorithm.get_global_step()
        try:
            with ExitStack() as stack:
                if algorithm.distributed_context.is_main_process:
                    if algorithm.run_settings.use_wandb:
                        wandb_run = start_wandb_run(directory, algorithm.saved_settings, self._wandb_id)
                        self._wandb_run = stack.enter_context(wandb_run)
                    if algorithm.tb_log is not None and hasattr(algorithm.tb_log, "writer"):
                        algorithm.tb_log.writer.close()  # It opens a new file when it is next used.
                    backup = directory.move_run_to_backup() if is_new_run else None
                    self._metrics_size = directory.rewind_metrics(self._metrics_size)
                    self._open_log_file(stack)
                    self._open_tensorboard(stack)
                    if backup:
                        algorithm.logger.info("The run that %s contained is now in %s", directory.path, backup.path)
                yield
        except BaseException:
            if backup and algorithm.get_global_step() == first_step:
                directory.restore_backup(backup)
                logging.getLogger(__name__).warning(
                    "The new run took no step, so the earlier run is back in %s", directory.path
                )
            raise

    def _open_log_file(self, stack: ExitStack) -> None:
        logger, path = self.algorithm.logger, self.algorithm.run_directory / LOG
        open_files = filter(None, (getattr(handler, "baseFilename", None) for handler in logger.handlers))
        if path.resolve() not in [Path(file).resolve() for file in open_files]:  # train.py opens it itself.
            handler = _LogFileHandler(path, encoding="utf-8", errors="backslashreplace")
            handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s"))
            logger.addHandler(handler)
            stack.callback(handler.close)
            stack.callback(logger.removeHandler, handler)

    def _open_tensorboard(self, stack: ExitStack) -> None:
        algorithm, directory = self.algorithm, self.algorithm.run_directory
        if algorithm.run_settings.use_tensorboard and not hasattr(algorithm.tb_log, "writer"):
            algorithm.tb_log = TBLog(str(directory.path), TENSORBOARD, use_tensorboard=True)
        if algorithm.tb_log is not None and hasattr(algorithm.tb_log, "writer"):
            stack.callback(algorithm.tb_log.writer.close)
            rewind_tensorboard(algorithm.tb_log, directory.read_metrics(), algorithm.get_global_step())

    @contextmanager
    def show_progress(self) -> Iterator[None]:
        """Show a progress bar of the steps within the block, on rank 0."""
        with ExitStack() as stack:
            if self.algorithm.distributed_context.is_main_process:
                progress = Progress("Training", self._total_steps, "step", self.algorithm.get_global_step(), False)
                self._progress = stack.enter_context(progress)
            yield

    def after_train_step(self, algorithm: ManagedAlgorithm) -> None:
        """Count the step that `algorithm` has taken."""
        algorithm.completed_steps = algorithm.it + 1
        self._first_step = self._first_step or (algorithm.get_global_step(), time.perf_counter())
        if self._progress:
            self._progress.advance(1)

    def is_estimate_due(self) -> bool:
        """Return whether enough is known for the first estimate of the remaining time."""
        if self._has_estimated or self._first_step is None:
            return False
        steps, seconds = (
            self.algorithm.get_global_step() - self._first_step[0],
            time.perf_counter() - self._first_step[1],
        )
        return steps + 1 >= _FIRST_ESTIMATE_STEPS or (steps > 0 and seconds > _FIRST_ESTIMATE_SECONDS)

    def log_step(self) -> None:
        """Log the last step's `log_dict`, the learning rate and the remaining time."""
        algorithm, step = self.algorithm, self.algorithm.get_global_step()
        values = flatten_metrics(algorithm.log_dict) | {"lr": algorithm.optimizer.param_groups[-1]["lr"]}
        message = f"step {step}/{self._total_steps}  loss {algorithm.out_dict['loss'].item():.3f}"
        if "train/util_ratio" in values:
            message += f"  pseudo-labels in use {values['train/util_ratio']:.0%}"
        if self._first_step and step > (first_step := self._first_step[0]):
            seconds = time.perf_counter() - self._first_step[1]
            message += f"  {estimate_remaining_time(seconds, step - first_step, self._total_steps - first_step)} left"
            self._has_estimated = True
        self.log_metrics(values, message)

    def log_evaluation(self, values: dict[str, float]) -> None:
        """Log the metrics `values` of an evaluation."""
        names = {"balanced_acc": "balanced accuracy", "tail_acc": "tail accuracy", "top-1-acc": "accuracy"}
        summary = ", ".join(f"{name} {values[f'eval/{key}']:.4f}" for key, name in names.items())
        split_name, step = self.algorithm.run_data.evaluation_split, self.algorithm.get_global_step()
        self.log_metrics(values, f"{split_name} at step {step}: {summary}")

    def log_metrics(self, values: Mapping[str, object], message: str | None = None) -> None:
        """Record `values` at the current step, and log `message` if there is one."""
        algorithm, step = self.algorithm, self.algorithm.get_global_step()
        if not algorithm.distributed_context.is_main_process:
            return
        if message:
            algorithm.logger.info(message)
        metrics = flatten_metrics(values)
        self._metrics_size = algorithm.run_directory.append_metrics({"step": step, **metrics})
        if algorithm.tb_log is not None:
            algorithm.tb_log.update(metrics, step)
        if self._wandb_run is not None:
            self._wandb_run.log(metrics, step=step)
