"""Collective operations of a distributed run. In a run of one process, each one returns at once."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from typing import cast

import numpy as np
import torch
import torch.distributed as dist
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.distributed.nn.functional import all_reduce


def read_torchrun_settings() -> dict[str, int | bool]:
    """Return the settings that identify this process if torchrun has started several, and else an empty mapping."""
    if "LOCAL_RANK" not in os.environ or int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return {}
    variables = {"world_size": "WORLD_SIZE", "rank": "RANK", "gpu": "LOCAL_RANK"}
    flags: dict[str, int | bool] = {"distributed": True, "multiprocessing_distributed": False}
    return flags | {key: int(os.environ[name]) for key, name in variables.items()}


@dataclass(frozen=True)
class DistributedContext:
    """This process's position in a run. Every rank must call the same methods in the same order.

    Attributes:
        rank: The index of this process.
        world_size: The number of processes.
        device: The device that this process trains on.
    """

    rank: int
    world_size: int
    device: torch.device

    @property
    def is_main_process(self) -> bool:
        """Whether this is rank 0, which writes the run directory."""
        return self.rank == 0

    @property
    def is_distributed(self) -> bool:
        """Whether the run has more than one process."""
        return self.world_size > 1

    def all_reduce_max(self, value: int) -> int:
        """Return the maximum of `value` over the ranks."""
        if not self.is_distributed:
            return value
        dist.all_reduce(tensor := torch.tensor(value, device=self.device), dist.ReduceOp.MAX)
        return int(tensor)

    def all_reduce_sum(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over the ranks. Gradients flow back to every rank."""
        return cast(Tensor, all_reduce(tensor)) if self.is_distributed else tensor

    def barrier(self) -> None:
        """Wait until every rank has called this method."""
        self.all_reduce_max(0)

    def all_gather_objects[T](self, value: T) -> list[T]:
        """Return each rank's picklable `value`, in the order of the ranks."""
        values = [value] * self.world_size
        if self.is_distributed:
            dist.all_gather_object(values, value)
        return values

    def broadcast_result[T](self, compute: Callable[[], T]) -> T:
        """Call `compute` on rank 0 only, and return its result on every rank. Two machines may round differently."""
        results = [compute() if self.is_main_process else None]
        if self.is_distributed:
            dist.broadcast_object_list(results)
        return cast(T, results[0])

    def broadcast_buffers(self, *modules: nn.Module) -> None:
        """Copy rank 0's buffers of `modules`, such as batch norm's statistics, to the other ranks."""
        for module in modules if self.is_distributed else ():
            for buffer in module.buffers():
                dist.broadcast(buffer, 0)

    def map_shards[T](self, indices: NDArray[np.int64], compute: Callable[[NDArray[np.int64]], T]) -> list[T]:
        """Call `compute` on one contiguous shard of `indices` per rank, and return every result in order."""
        shard = np.array_split(indices, self.world_size)[self.rank]
        results = self.all_gather_objects(compute(shard) if len(shard) else None)
        return [result for result in results if result is not None]
