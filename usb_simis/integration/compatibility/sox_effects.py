"""The audio effects of USB's strong view, for a torchaudio that no longer has SoX. They approximate SoX's."""

import torch
import torchaudio
from torch import Tensor

REVERB_SECONDS = 0.5


def _change_speed(wave: Tensor, factor: float) -> Tensor:
    return torch.nn.functional.interpolate(wave[None], size=max(1, round(wave.shape[-1] / factor)), mode="linear")[0]


def _add_reverb(wave: Tensor, sample_rate: int) -> Tensor:
    # A room's impulse response, as noise that decays by 60 dB.
    response = torch.logspace(0, -3, int(REVERB_SECONDS * sample_rate))
    response *= torch.randn_like(response)
    reverberated: Tensor = torchaudio.functional.fftconvolve(wave, (response / response.norm())[None])
    return reverberated[:, : wave.shape[-1]]


def apply_effects_tensor(wave: Tensor, sample_rate: int, effects: list[list[str]]) -> tuple[Tensor, int]:
    """Apply the SoX `effects` to `wave`, which has `sample_rate`, and return the result with its rate."""
    wave = wave.float()
    for name, *_, value in effects:
        if name == "gain":
            wave = wave * 10 ** (float(value) / 20) / wave.abs().max().clamp(min=1e-9)
        elif name == "pitch":
            wave = _change_speed(wave, 2 ** (float(value) / 1200))  # USB asks for 2 cents at most: 0.1% of the length.
        elif name == "speed":
            wave = _change_speed(wave, float(value))
        elif name == "reverb":
            wave = _add_reverb(wave, sample_rate)
        elif name == "rate":
            wave, sample_rate = torchaudio.functional.resample(wave, sample_rate, int(value)), int(value)
        else:
            raise NotImplementedError(f"this torchaudio has no SoX, and usb-simis has no replacement for '{name}'")
    return wave.clamp(-1, 1), sample_rate
