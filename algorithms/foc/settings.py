"""The settings of the methods with overclustering heads, which docs/overclustering.md describes."""

from dataclasses import replace
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from usb_simis.settings.schema import Fraction, MethodSettings, Momentum, NetInput, PositiveFraction, RepeatCount
from usb_simis.settings.traits import AlgorithmTraits


class ClusterSettings(MethodSettings):
    """The settings that `foc` and `<base>_foc` share."""

    foc_clusters: Annotated[int, Field(ge=2, le=10_000)] | None = None


class OverclusteredSettings(ClusterSettings):
    """The settings of `<base>_foc`."""

    foc_ambiguity: NonNegativeFloat = 1.0
    foc_ambiguous_share: PositiveFraction = 0.4
    foc_detach: bool = True
    foc_damping: Fraction = 0

    def adjust_traits(self, traits: AlgorithmTraits) -> AlgorithmTraits:
        """Return `traits`. Without `foc_detach`, the ambiguity output trains the net through the weak view."""
        return traits if self.foc_detach else replace(traits, supports_detached_weak_view=False)


class FOCSettings(ClusterSettings):
    """The settings of `foc`."""

    foc_heads: Annotated[int, Field(ge=1, le=100)] = 5
    foc_dropout: Momentum = 0.5
    foc_input: NetInput = "rgb"
    foc_views: Literal["supplement", "usb"] = "supplement"
    foc_ce: NonNegativeFloat = 1.0
    foc_inverse: NonNegativeFloat = 1.0
    foc_mi: NonNegativeFloat = 1.0
    foc_class_pairs: bool = True
    foc_balanced: bool = True
    foc_unlabeled: Fraction = 0.5
    foc_repeat: RepeatCount = 3
    foc_warmup: Fraction = 0.3
    foc_heads_only: Fraction = 0.1
    foc_heads_lr: PositiveFloat = 1e-3
    foc_turn: PositiveInt = 5
    foc_plateau: PositiveInt = 100
    foc_stop: PositiveFraction = 1 / 3

    def adjust_traits(self, traits: AlgorithmTraits) -> AlgorithmTraits:
        """Return `traits`. With `foc_balanced`, the heads train on equally frequent classes."""
        return replace(traits, corrects_class_prior=self.foc_balanced)

    @model_validator(mode="after")
    def _check_phases(self) -> Self:
        if self.foc_warmup < 1 < self.foc_warmup + self.foc_heads_only:
            raise ValueError("foc_warmup and foc_heads_only are fractions of the run, and add up to more than 1")
        return self
