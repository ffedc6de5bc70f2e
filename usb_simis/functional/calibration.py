"""Temperature scaling: fits the divisor of (N, K) logits that makes confidence match the probability of correctness."""

import math
from collections.abc import Callable

import torch
from scipy.optimize import minimize_scalar
from torch import Tensor
from torch.nn.functional import binary_cross_entropy

_MAX_TEMPERATURE = 30


def compute_confidence(logits: Tensor, temperature: float) -> Tensor:
    """Return the (N,) largest softmax probabilities of `logits` at `temperature`, clamped below 1."""
    return (logits.double() / temperature).softmax(1).amax(1).clamp(max=1 - 1e-9)


def _minimize_loss(compute_loss: Callable[[float], Tensor]) -> float:
    """Return the temperature that minimizes `compute_loss`. A grid search brackets it, as both tails are flat."""
    grid = torch.linspace(-math.log(_MAX_TEMPERATURE), math.log(_MAX_TEMPERATURE), 15).tolist()
    best_index = min(range(len(grid)), key=lambda index: float(compute_loss(math.exp(grid[index]))))
    bounds = grid[max(0, best_index - 1)], grid[min(len(grid) - 1, best_index + 1)]
    result = minimize_scalar(lambda x: float(compute_loss(math.exp(x))), bounds=bounds, options={"xatol": 1e-3})
    return round(math.exp(result.x), 3)


def fit_temperature(logits: Tensor, labels: Tensor) -> float:
    """Return the temperature that minimizes the log loss of the confidence of `logits` on held-out `labels`.

    Platt's smoothed targets prevent overconfidence when N is small.
    """
    is_correct = logits.argmax(1) == labels
    correct_count, error_count = int(is_correct.sum()), int((~is_correct).sum())
    targets = torch.where(is_correct, (correct_count + 1) / (correct_count + 2), 1 / (error_count + 2)).double()
    return _minimize_loss(lambda temperature: binary_cross_entropy(compute_confidence(logits, temperature), targets))


def match_temperature(logits: Tensor, reference_confidence: Tensor) -> float:
    """Return the temperature at which the mean confidence of `logits` equals the mean of `reference_confidence`."""
    target = reference_confidence.mean()
    return _minimize_loss(lambda temperature: (compute_confidence(logits, temperature).mean() - target).abs())
