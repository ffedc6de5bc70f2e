"""Executors, which start a comparison's runs as local processes or as cluster jobs through submitit."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

import torch

from ..errors import InputError, TrainingError
from ..settings.schema import Settings
from ..settings.yaml_files import SettingsDict

if TYPE_CHECKING:  # submitit is an optional dependency.
    import submitit
    from submitit.helpers import DelayedSubmission

_MAX_DEFAULT_LOCAL_SLOTS = 8  # Each run uses over 1 GB of memory.
_MAX_RUNS_PER_GPU, _SMALL_RUN_GPU_BYTES = 4, 6 * 2**30
_SMALL_NETS, _MAX_SMALL_STEP_PIXELS = ("small_cnn", "wrn_28_2"), 2**20
_DEFAULT_SLURM_SLOTS = 100
_DEFAULT_JOB_PARAMETERS = {"name": "usb-simis", "timeout_min": 24 * 60}
_MAX_REQUEUE_COUNT = 100
_REQUEUE_TIMEOUT_SECONDS = 600
_LOCAL_POLL_SECONDS, _SLURM_POLL_SECONDS = 0.1, 10.0
# Prefixes of the Slurm states in which a job is still active, although submitit's `Job.done()` returns True.
_ACTIVE_STATES = (
    "SUSPENDED",
    "STOPPED",
    "CONFIGURING",
    "RESIZING",
    "SIGNALING",
    "STAGE_OUT",
    "REQUEUE",
    "RESV_DEL_HOLD",
)


@dataclass(frozen=True)
class Command:
    """The `arguments` of a usb-simis process, whose stdout and stderr are appended to `output_path`."""

    arguments: list[str]
    output_path: Path

    def start(self, **environment: str) -> subprocess.Popen[bytes]:
        """Start the process, with the variables in `environment` added to those of this process."""
        with self.output_path.open("ab") as output:
            argv = [sys.executable, "-m", "usb_simis", *self.arguments]
            return subprocess.Popen(argv, stdout=output, stderr=output, env=os.environ | environment)


class Job(Protocol):
    """A started command. The methods are those of `subprocess.Popen`."""

    def poll(self) -> int | None:
        """Return the exit status, or None while the job is active."""

    def terminate(self) -> None:
        """Request that the job stop."""

    def wait(self) -> object:
        """Block until the job has exited."""


class Executor(Protocol):
    """Starts commands as jobs.

    Attributes:
        poll_seconds: The interval at which to poll the jobs.
        is_remote: Whether the jobs run on other machines.
    """

    poll_seconds: float
    is_remote: bool

    def count_slots(self, runs: Sequence[Settings]) -> int:
        """Decide and return the maximum number of concurrent jobs, given the settings of the pending `runs`."""

    def start(self, command: Command, slot: int) -> Job:
        """Start `command`. `slot` is an index below `count_slots` that no other active job has."""


class LocalExecutor:
    """Divides this machine's cores and GPUs among `slot_count` processes, or as `count_local_slots` decides."""

    is_remote, poll_seconds = False, _LOCAL_POLL_SECONDS

    def __init__(self, slot_count: int | None) -> None:
        self.requested_count = slot_count

    def count_slots(self, runs: Sequence[Settings]) -> int:
        """Return the requested number of processes, or the default for `runs`."""
        self.slot_count = self.requested_count or count_local_slots(runs)
        return self.slot_count

    def start(self, command: Command, slot: int) -> Job:
        """Start `command` as a child process, with the threads and the GPU of `slot`."""
        gpu_count = torch.cuda.device_count()
        if gpu_count > 1 and not any(argument.startswith("gpu=") for argument in command.arguments):
            command = Command([*command.arguments, f"gpu={slot % gpu_count}"], command.output_path)
        return command.start(OMP_NUM_THREADS=str(max(1, torch.get_num_threads() // self.slot_count)))


def count_local_slots(runs: Sequence[Settings], max_runs_per_gpu: int = _MAX_RUNS_PER_GPU) -> int:
    """Return how many of `runs` this machine trains at once: one for each core, or up to `max_runs_per_gpu` per GPU.

    A small run cannot keep a GPU busy, because Python launches its kernels more slowly than they execute.
    """
    gpu_indices, core_count = range(torch.cuda.device_count()), torch.get_num_threads()
    if all(run.gpu is None for run in runs):
        return 1 if any(run.device == "mps" for run in runs) else min(core_count, _MAX_DEFAULT_LOCAL_SLOTS)
    memory_bytes: int = min(torch.cuda.get_device_properties(index).total_memory for index in gpu_indices)
    limits = max_runs_per_gpu, memory_bytes // _SMALL_RUN_GPU_BYTES, core_count // len(gpu_indices)
    return len(gpu_indices) * (max(1, min(limits)) if all(map(_is_small_run, runs)) else 1)


def _is_small_run(run: Settings) -> bool:
    step_pixels = run.batch_size * (1 + 2 * run.uratio) * run.img_size**2
    return run.freeze_backbone or (run.net in _SMALL_NETS and step_pixels <= _MAX_SMALL_STEP_PIXELS)


class SubmititExecutor:
    """Submits jobs through submitit.

    Args:
        cluster: `slurm`, or `local` to run the same jobs on this machine.
        parameters: The parameters of submitit's `AutoExecutor`. Decimal strings are converted to integers.
        log_directory: The directory for submitit's scripts and logs.
        slot_count: The maximum number of concurrent jobs, or None for the default of `cluster`.
    """

    def __init__(self, cluster: str, parameters: SettingsDict, log_directory: Path, slot_count: int | None) -> None:
        try:
            from submitit import AutoExecutor
        except ImportError:
            raise InputError("--cluster requires submitit: pip install 'usb-simis[slurm]'") from None
        self.is_remote = cluster == "slurm"
        self.poll_seconds = _SLURM_POLL_SECONDS if self.is_remote else _LOCAL_POLL_SECONDS
        self.requested_count = slot_count
        parameters = {key: int(value) if str(value).isdecimal() else value for key, value in parameters.items()}
        try:
            self._executor = AutoExecutor(log_directory, cluster, slurm_max_num_timeout=_MAX_REQUEUE_COUNT)
            self._executor.update_parameters(**_DEFAULT_JOB_PARAMETERS | parameters)
        except (NameError, ValueError, AssertionError, RuntimeError) as error:
            raise InputError(f"--cluster {cluster}: {error}") from None

    def count_slots(self, runs: Sequence[Settings]) -> int:
        """Return the requested number of jobs, or the default of the cluster for `runs`."""
        return self.requested_count or (_DEFAULT_SLURM_SLOTS if self.is_remote else count_local_slots(runs, 1))

    def start(self, command: Command, slot: int) -> Job:
        """Submit `command`. The cluster assigns the resources, so `slot` is unused."""
        from submitit.core.utils import FailedJobError

        try:
            return SubmititJob(self._executor.submit(RemoteCommand(command)), command.output_path)
        except FailedJobError as error:
            raise TrainingError(f"job submission failed: {error}") from None


@dataclass
class RemoteCommand:
    """The callable that submitit runs on a node. It runs `command` as `process` and returns the exit status."""

    command: Command
    process: subprocess.Popen[bytes] | None = None

    def __call__(self) -> int:
        process = self.process = self.command.start()
        # Slurm may signal only this process, in which submitit ignores SIGTERM. The child saves a checkpoint on it.
        signal.signal(signal.SIGTERM, lambda *_: process.terminate())
        try:
            status = process.wait()
        finally:
            process.terminate()
        if status == -signal.SIGTERM:
            time.sleep(_REQUEUE_TIMEOUT_SECONDS)  # Until Slurm kills the job, or signals submitit to requeue it.
        return status

    def checkpoint(self) -> DelayedSubmission:
        """Stop `process`, and return the job that resumes its run. submitit calls this on timeout or preemption."""
        from submitit.helpers import DelayedSubmission

        if self.process and self.process.returncode is None:
            self.process.terminate()
            with suppress(ChildProcessError):
                os.waitpid(self.process.pid, 0)  # The interrupted `Popen.wait` still holds its lock.
        return DelayedSubmission(RemoteCommand(self.command))


@dataclass
class SubmititJob:
    """Adapts submitit's `job` to the `Job` protocol. The cause of a cluster failure is appended to `output_path`."""

    job: submitit.Job[int]
    output_path: Path

    def poll(self) -> int | None:
        """Return the exit status, which is 1 after a cluster failure, or None while the job is active."""
        if not self.job.done() or (
            not self.job.paths.result_pickle.exists() and self.job.state.startswith(_ACTIVE_STATES)
        ):
            return None
        if self.job.exception() is None:
            return self.job.result()
        with self.output_path.open("a") as output:
            print(f"job {self.job.job_id} ended in state {self.job.state}; see {self.job.paths.stderr}", file=output)
        return 1

    def terminate(self) -> None:
        """Cancel the job."""
        self.job.cancel(check=False)

    def wait(self) -> None:
        """Return immediately: the cluster's scheduler cleans up a canceled job."""
