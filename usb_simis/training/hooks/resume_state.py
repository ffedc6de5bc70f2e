"""The state that lets a run resume exactly, and that keeps any other run from resuming its checkpoint."""

import random
from pathlib import Path

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from ...errors import InputError
from ...runs.directory import BEST_CHECKPOINT, FORMAT, READABLE_FORMATS, RunDirectory
from ...settings.schema import RESUMABLE_KEYS
from .. import checkpoint_keys
from ..base import ManagedAlgorithm
from ..fingerprints import TEST_SET_KEY, compute_fingerprints, describe_changed_data, describe_changed_settings
from ..method import StatefulHook
from ..migration import migrate_format_1_settings
from ..types import StateDict

_KEYS_SHARED_BY_RANKS = {"model", "ema_model", "optimizer", "scheduler", "it", "epoch"}
_KEYS_SHARED_BY_RANKS |= {checkpoint_keys.METRICS, checkpoint_keys.RESUME_STATE}


def seed_generators(seed: int) -> None:
    """Seed the global generators of Python, NumPy and torch with `seed`."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    torch.manual_seed(seed)


def _get_random_states(device: torch.device) -> StateDict:
    name, key, *other_fields = np.random.get_state()
    return {
        "python": random.getstate(),
        "numpy": (name, np.asarray(key).tolist(), *other_fields),
        "torch": torch.get_rng_state(),
        device.type: None if device.type == "cpu" else torch.get_device_module(device).get_rng_state(),
    }


class ResumeStateHook(StatefulHook[ManagedAlgorithm]):
    """Saves the format, the settings, the data's fingerprints and each rank's own state."""

    affects_prediction = False

    def __init__(self) -> None:
        self._fingerprints: dict[str, str] | None = None
        self._other_random_states: list[StateDict] = []
        self._other_rank_states: list[StateDict] = []
        self._has_epoch_ended = True

    def before_run(self, algorithm: ManagedAlgorithm) -> None:
        """Reset a best score of `algorithm` that has no checkpoint, and end an epoch whose last step was saved."""
        if not (algorithm.run_directory / BEST_CHECKPOINT).exists():
            algorithm.best_eval_acc = 0.0
        # The checkpoint of an epoch's last step is written before the hooks see that epoch's end.
        if not self._has_epoch_ended and algorithm.it and algorithm.start_epoch > algorithm.epoch:
            algorithm.call_hook("after_train_epoch")

    def before_train_epoch(self, algorithm: ManagedAlgorithm) -> None:
        """Record that `algorithm` is within an epoch."""
        self._has_epoch_ended = False

    def after_train_epoch(self, algorithm: ManagedAlgorithm) -> None:
        """Record that `algorithm` is between epochs."""
        self._has_epoch_ended = True

    def get_fingerprints(self, algorithm: ManagedAlgorithm) -> dict[str, str]:
        """Return the fingerprints of the data of `algorithm`. The first call must precede any expansion."""
        self._fingerprints = self._fingerprints or compute_fingerprints(algorithm.run_data)
        return self._fingerprints

    def gather_rank_states(self, algorithm: ManagedAlgorithm) -> None:
        """Collect the other ranks' state of `algorithm`. Every rank calls this before rank 0 saves."""
        context = algorithm.distributed_context
        self._other_random_states = context.all_gather_objects(_get_random_states(context.device))[1:]
        # A method's own entries, such as FlexMatch's thresholds, differ between ranks.
        entries = {} if context.is_main_process else algorithm.get_save_dict()
        state = {key: value for key, value in entries.items() if key not in _KEYS_SHARED_BY_RANKS}
        self._other_rank_states = context.all_gather_objects(tree_map_only(torch.Tensor, torch.Tensor.cpu, state))[1:]

    def state_dict(self, algorithm: ManagedAlgorithm) -> StateDict:
        """Return the state of the run of `algorithm`."""
        return {
            "format": FORMAT,
            "settings": algorithm.saved_settings,
            "data": self.get_fingerprints(algorithm),
            "epoch_ended": self._has_epoch_ended,
            "ranks": algorithm.distributed_context.world_size,
            "random": [_get_random_states(algorithm.get_device()), *self._other_random_states],
            "rank_states": [{}, *self._other_rank_states],
        }

    def load_state_dict(self, algorithm: ManagedAlgorithm, state: StateDict) -> None:
        """Restore the random states that `state` has for this rank of `algorithm`."""
        self._has_epoch_ended = state.get("epoch_ended", True)
        for random_states in state["random"][algorithm.distributed_context.rank :][:1]:
            random.setstate(random_states["python"])
            np.random.set_state(random_states["numpy"])
            torch.set_rng_state(random_states["torch"])
            if (device_state := random_states.get(algorithm.get_device().type)) is not None:
                torch.get_device_module(algorithm.get_device()).set_rng_state(device_state)

    def prepare_resume(self, algorithm: ManagedAlgorithm, checkpoint: StateDict, path: Path) -> None:
        """Check that `checkpoint`, from `path`, is of the run of `algorithm`, and put this rank's entries into it."""
        if checkpoint["it"] > algorithm.num_train_iter:
            raise InputError(f"{path} is at step {checkpoint['it']}, past num_train_iter ({algorithm.num_train_iter})")
        if (state := checkpoint.get(checkpoint_keys.RESUME_STATE)) is None:  # USB wrote it.
            return
        if state["format"] not in READABLE_FORMATS:
            raise InputError(f"{path} has format {state['format']}, and this version reads formats 1 to {FORMAT}")
        saved, current, context = dict(state["settings"]), dict(algorithm.saved_settings), algorithm.distributed_context
        saved = migrate_format_1_settings(saved) if state["format"] == 1 else saved
        if checkpoint["it"] < algorithm.num_train_iter:  # It sets the size of a step's batch.
            saved["the number of processes"], current["the number of processes"] = state["ranks"], context.world_size
        fingerprints = {key: value for key, value in self.get_fingerprints(algorithm).items() if key != TEST_SET_KEY}
        if changes := describe_changed_settings(saved, current, RESUMABLE_KEYS) or describe_changed_data(
            state["data"], fingerprints, algorithm.run_data, RunDirectory(path.parent)
        ):
            raise InputError(
                f"cannot resume {path}: {changes}. Undo that, use another directory, or --overwrite to start again"
            )
        for name, hook in algorithm.hooks_dict.items():
            if isinstance(hook, StatefulHook) and name not in checkpoint:
                raise InputError(
                    f"cannot resume {path}: it has no state for the hook '{name}'. "
                    "If the hook was renamed, register it under its earlier name"
                )
        for rank_state in state.get("rank_states", [])[context.rank :][:1]:
            checkpoint.update(rank_state)
