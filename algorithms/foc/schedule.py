"""What each step of FOC trains, and when its learning rate drops or it stops."""

from dataclasses import dataclass
from typing import Literal

type Phase = Literal["warm-up", "heads only", "fine-tuning"]

# One type of head becomes stale while the other moves the backbone, so even a short run alternates this often.
_MIN_ALTERNATIONS = 100


@dataclass(frozen=True)
class Phases:
    """The steps `warmup_end` and `heads_end` that end the first two phases, and the steps between alternations."""

    warmup_end: int
    heads_end: int
    alternation_interval: int

    @classmethod
    def from_fractions(cls, steps: int, warmup: float, heads_only: float, alternation_interval: float) -> Phases:
        """Return the phases for the fractions `warmup` and `heads_only` of `steps`. Limit `alternation_interval`."""
        interval = max(1, round(min(alternation_interval, steps / _MIN_ALTERNATIONS)))
        return cls(round(warmup * steps), round(min(1, warmup + heads_only) * steps), interval)

    def get_phase(self, step: int) -> Phase:
        """Return the phase of `step`."""
        return "warm-up" if step < self.warmup_end else "heads only" if step < self.heads_end else "fine-tuning"

    def is_overclustering_step(self, step: int) -> bool:
        """Return whether `step` trains the overclustering heads, and not the normal ones."""
        return step // self.alternation_interval % 2 == 0


@dataclass
class Plateau:
    """The progress of the validation score. Checkpoints store it under these field names."""

    best: float = 0.0
    gained_at: int = 0  # The step of the last improvement.
    dropped_at: int = 0  # The step of the learning rate's last drop.
    drops: int = 0
    stalled_for: int = 0

    def record_score(self, step: int, score: float, plateau_steps: float, first_step: int) -> None:
        """Record `score` at `step`. After `first_step`, each `plateau_steps` with no improvement count as a drop."""
        if score > self.best or step <= first_step:
            self.best, self.gained_at = max(score, self.best), max(step, first_step)
        self.stalled_for = max(0, step - self.gained_at)
        if step - max(self.gained_at, self.dropped_at) >= plateau_steps:
            self.drops, self.dropped_at = self.drops + 1, step
