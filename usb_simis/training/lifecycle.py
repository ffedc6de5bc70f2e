"""The life cycle of a managed run around USB's loop: resume, train, save and write the results."""

import logging
from argparse import Namespace
from contextlib import ExitStack, nullcontext
from pathlib import Path

import torch
from semilearn.core.utils import TBLog
from torch import nn

from ..errors import InputError
from ..functional.schedules import compute_epoch_index
from ..nets.acceleration import keep_freed_memory
from ..nets.devices import redirect_cuda_calls
from ..runs.directory import BEST_CHECKPOINT, CHECKPOINT, PREVIOUS_CHECKPOINT
from ..scoped_patch import patch_temporarily
from ..settings.yaml_files import SettingsDict
from . import checkpoint_keys, checkpoints
from .base import ManagedAlgorithm
from .cuda_graph import enable_graphed_step
from .data.builder import check_dataset_name
from .evaluation import compute_logits, load_first_batch
from .hooks.evaluation import EvaluationHook
from .hooks.metrics import MetricsHook
from .hooks.resume_state import ResumeStateHook
from .hooks.scoped import ScopedHook, WeakViewGuardHook
from .labeled_set_sync import synchronize_labeled_set
from .method import MethodBase
from .net_setup import move_to_device, unwrap_model
from .output_cache import OutputCache
from .results import write_results
from .run_description import describe_run, write_run_description
from .signals import DeferredSignals, StopRequested, translate_errors
from .types import NetBuilder, StateDict


class RunLifecycle(MethodBase):
    """The first base class of a managed run, which wraps what its methods do."""

    request: SettingsDict | None

    def __init__(self, args: Namespace, net_builder: NetBuilder, tb_log: TBLog | None, logger: logging.Logger) -> None:
        self.logger, self.deferred_signals = logger, DeferredSignals()
        self.metrics_logger = self.metrics_hook = MetricsHook(self)
        self.loaded_from: Path | None = None
        self._fallback_reason, self._has_checked_checkpoint = "", False
        super().__init__(args=args, net_builder=net_builder, tb_log=tb_log, logger=logger)
        for model in (self.model, self.ema_model):
            if self.run_settings.freeze_backbone and isinstance(
                head := getattr(model, "aux_classifier", None), nn.Linear
            ):
                # ABC and TRAS predict with this head, so it too starts as the frozen model.
                head.load_state_dict(self.get_net(model).get_submodule("classifier").state_dict())
            move_to_device(model, self.run_settings)
        if 0 in self.labeled_counts:
            synchronize_labeled_set(self, sum(self.labeled_counts))  # USB's methods would divide by that count.

    def set_hooks(self) -> None:
        """Register the run's hooks after all others, so that a checkpoint has what those did in its step."""
        super().set_hooks()
        if self.run_settings.detach_weak and self.run_settings.traits.supports_detached_weak_view is None:
            self.register_hook(WeakViewGuardHook())
        self.resume_hook = ResumeStateHook()
        self.register_hook(self.metrics_hook, checkpoint_keys.METRICS, "LOWEST")
        self.register_hook(
            EvaluationHook(self.metrics_hook, self.deferred_signals, self._save_run), "RunEvaluation", "LOWEST"
        )
        self.register_hook(self.resume_hook, checkpoint_keys.RESUME_STATE, "LOWEST")
        self.own_hooks = list(self._hooks)

    def get_save_dict(self) -> StateDict:
        """Return the checkpoint. USB's own step count is one too high once the loop has ended."""
        return super().get_save_dict() | {"it": self.completed_steps}

    def save_model(self, save_name: str, save_path: str | Path) -> None:
        """Write the checkpoint `save_name` into the directory `save_path`."""
        checkpoints.save_checkpoint(self.get_save_dict(), path := Path(save_path, save_name))
        if not self._has_checked_checkpoint and (type_names := checkpoints.list_unloadable_types(path)):
            self.logger.warning(
                "This run cannot be resumed: its checkpoint contains %s. Save only tensors, arrays and plain values",
                ", ".join(type_names),
            )
        self._has_checked_checkpoint = True

    def _save_run(self, is_best: bool = False) -> None:
        """Every rank calls this, and rank 0 writes."""
        self.resume_hook.gather_rank_states(self)
        if self.distributed_context.is_main_process:
            # In the other order, a kill between the two would lose the best model.
            for name in (BEST_CHECKPOINT, CHECKPOINT) if is_best else (CHECKPOINT,):
                self.save_model(name, self.run_directory.path)

    def load_model(self, load_path: str) -> StateDict:
        """Load the checkpoint `load_path`, or the newest valid one before it, and return it."""
        checkpoint, path, self._fallback_reason = checkpoints.read_newest_valid_checkpoint(Path(load_path))
        load = torch.load

        def load_validated(file: str, *args: object, **kwargs: object) -> object:
            return checkpoint if file == str(path) else load(file, *args, **kwargs)  # type: ignore[arg-type]

        # USB's `load_model` takes a path, and reads it with `torch.load`.
        with (
            patch_temporarily(torch, load=load_validated),
            redirect_cuda_calls(self.get_device()),
            ExitStack() as handles,
        ):
            for model in (self.model, self.ema_model):
                handles.enter_context(model.register_load_state_dict_pre_hook(_match_module_prefix))
            try:
                if self.args.resume:
                    self.resume_hook.prepare_resume(self, checkpoint, path)
                super().load_model(str(path))
            except InputError:
                raise
            except (RuntimeError, KeyError, ValueError, TypeError) as error:
                raise InputError(f"the checkpoint {path} does not fit this run: {str(error)[:300]}") from None
        self.epoch, self.loaded_from = checkpoint["epoch"] - 1, path
        if not self.custom_loaders or len(self.loader_dict["train_lb"]) * self.epochs >= self.num_train_iter:
            # USB would skip the rest of an interrupted epoch.
            self.start_epoch = compute_epoch_index(self.it, self.num_train_iter, self.epochs)
        return checkpoint

    def train(self) -> None:
        """Run USB's loop in the run directory, and write the results."""
        if not self.custom_loaders:
            check_dataset_name(self.run_settings.dataset)
        # When a resume fails, train.py swallows the error and turns `resume` off. Trying again raises it.
        self.args.resume = self.args.resume or self.resume
        # A script may change these in `args` between two calls.
        launch_flags = {key: getattr(self.args, key) for key in ("resume", "overwrite", "load_path")}
        checkpoint_path = checkpoints.check_run_directory(self.run_settings.model_copy(update=launch_flags))
        if checkpoint_path and self.loaded_from is None:
            self.load_model(str(checkpoint_path))
        with torch.random.fork_rng(devices=[]):
            _check_net(self)
        if self.run_settings.fast:
            keep_freed_memory()
        context = self.distributed_context
        with translate_errors(self.run_directory, context.is_distributed):
            context.barrier()  # No rank may still be checking the directory when rank 0 locks it.
            with (
                self.run_directory.acquire_lock() if context.is_main_process else nullcontext(),
                redirect_cuda_calls(context.device),
            ):
                self._run_locked()
        self.deferred_signals.raise_pending_signal()

    def _run_locked(self) -> None:
        directory, is_main_process = self.run_directory, self.distributed_context.is_main_process
        is_new_run = self.loaded_from is None or not directory.contains(self.loaded_from)
        if is_main_process and not is_new_run and self._fallback_reason:
            (directory / CHECKPOINT).unlink(missing_ok=True)  # The next save would keep it in place of the valid one.
        self.completed_steps, self.output_cache = self.it, OutputCache()
        if self.it >= self.num_train_iter:  # As after the last step of an uninterrupted run.
            self.enable_output_cache()
        with self.metrics_hook.open_outputs(is_new_run):
            write_run_description(self, self.resume_hook.get_fingerprints(self), self.request if is_new_run else None)
            for line in describe_run(self, self.loaded_from, self._fallback_reason):
                self.logger.info(line)
            if getattr(self, "warmup_stage", False):
                self.warmup()
            with self.deferred_signals.defer_signals():
                self._run_usb_loop()
                self._save_run()
            if self.deferred_signals.received:
                self.loaded_from = None
                self.logger.info("Stopped and saved at step %d. Continue with --resume", self.completed_steps)
            elif is_main_process:
                self.results_dict = write_results(self, self.metrics_hook)
                (directory / PREVIOUS_CHECKPOINT).unlink(missing_ok=True)
            else:
                self.results_dict = {}
            self.output_cache = OutputCache()

    def _run_usb_loop(self) -> None:
        # A user's loaders may change the batch shape, and a user's hook any Python value that the step reads.
        is_unmodified = not self.custom_loaders and self._hooks == self.own_hooks
        is_graphed = self.run_settings.cuda_graph and self.get_device().type == "cuda" and is_unmodified
        try:
            with self.metrics_hook.show_progress(), enable_graphed_step(self) if is_graphed else nullcontext():
                super().train()
        except StopRequested:
            pass
        finally:
            for hook in self._hooks:
                if isinstance(hook, ScopedHook):
                    hook.exit_stack.close()


def _match_module_prefix(model: nn.Module, weights: StateDict, *_: object) -> None:
    """A checkpoint's keys start with `module.` if its model was wrapped, and this run's model may differ in that."""
    prefix = "" if unwrap_model(model) is model else "module."
    renamed = {prefix + name.removeprefix("module."): weight for name, weight in weights.items()}
    weights.clear()
    weights.update(renamed)


def _check_net(algorithm: ManagedAlgorithm) -> None:
    settings = algorithm.run_settings
    try:
        output_count = compute_logits(algorithm, [load_first_batch(algorithm)]).logits.shape[1]
    except (RuntimeError, AssertionError, IndexError, KeyError, TypeError) as error:
        raise InputError(
            f"net '{settings.net}' cannot score a batch of this data (img_size is {settings.img_size}); "
            f"a net returns a dictionary with 'logits' and 'feat'. It raised {error!r}"
        ) from None
    if output_count != settings.num_classes:
        raise InputError(
            f"net '{settings.net}' has {output_count} outputs, and the data has {settings.num_classes} classes"
        )
