"""The settings of `simis_plus`."""

from typing import Annotated

from pydantic import Field

from usb_simis.settings.schema import Fraction, MethodSettings, RepeatCount


class SimiSPlusSettings(MethodSettings):
    """The settings of `simis_plus`, which docs/methods.md describes."""

    simis_share: Fraction = 0.7
    simis_repeat: RepeatCount = 3
    simis_balance: Fraction = 0.5
    simis_plus_blend: Fraction = 0.5
    simis_plus_even: bool = True
    simis_plus_teach: bool = True
    simis_plus_cutoff: Fraction = 0.6
    simis_plus_temperature: Annotated[float, Field(ge=0.01)] = 0.5
    simis_plus_train: bool | None = None
