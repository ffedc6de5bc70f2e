import math

import pytest
import torch

from usb_simis.functional.calibration import fit_temperature, match_temperature


def test_temperatures_match_known_values():
    logits = torch.tensor([[4.0, 0.0]] * 8)
    confidence = (6 * 7 / 8 + 2 * 1 / 4) / 8  # The mean of Platt's targets for 6 correct and 2 incorrect predictions.
    expected = 4 / math.log(confidence / (1 - confidence))
    assert fit_temperature(logits, torch.tensor([0] * 6 + [1] * 2)) == pytest.approx(expected, rel=2e-3)
    assert match_temperature(logits, torch.tensor([0.7, 0.9])) == pytest.approx(4 / math.log(4), rel=2e-3)
