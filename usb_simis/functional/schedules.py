"""The linear learning rate schedule, and the epoch of each step.

Steps and epochs are counted from 0. If `epoch_count` does not divide `step_count`, epoch lengths differ by one step.
"""


def compute_epoch_index(step: int, step_count: int, epoch_count: int) -> int:
    """Return the index of the epoch that contains `step`, if `step_count` steps form `epoch_count` epochs."""
    return ((step + 1) * epoch_count - 1) // step_count


def list_remaining_epoch_steps(step: int, step_count: int, epoch_count: int) -> range:
    """Return the steps from `step` to the end of its epoch, if `step_count` steps form `epoch_count` epochs."""
    return range(step, (compute_epoch_index(step, step_count, epoch_count) + 1) * step_count // epoch_count)


def compute_linear_lr_factor(step: int, step_count: int, warmup_steps: int) -> float:
    """Return the learning rate's factor at `step`: it rises to 1 over `warmup_steps`, and is 0 at `step_count`."""
    if step < warmup_steps:
        return (step + 1) / warmup_steps
    return max(0, step_count - step) / max(1, step_count - warmup_steps)
