"""The properties of an algorithm that a managed run depends on, and their values for the built-in names."""

from collections.abc import Iterable, Mapping
from dataclasses import asdict, dataclass, replace
from typing import Literal

type UnlabeledViews = Literal["none", "weak", "two_weak", "weak_and_strong", "two_strong", "two_strong_and_rotation"]

DEFAULT_ALGORITHM = "fixmatch"
SUPERVISED_FALLBACKS = {False: "supervised_la", True: "fullysupervised_la"}  # By `uses_hidden_labels`.
FOC_SUFFIX = "_foc"


@dataclass(frozen=True, kw_only=True)
class AlgorithmTraits:
    """What a managed run needs to know about an algorithm. Assign an instance to the class attribute `traits`.

    Attributes:
        requires_labels: False if it also trains with an empty labeled set.
        requires_all_classes: True if every class must have a label.
        uses_unlabeled_data: False if its step has no loss on the unlabeled set.
        uses_hidden_labels: True for an upper bound, which is also given the labels of the unlabeled set.
        unlabeled_views: The views of each unlabeled image that its step takes.
        uses_strong_labeled_view: True if its labeled batches also need a strong view, `x_lb_s`.
        mixes_labels: True if the targets of its labeled loss are MixUp's, and not the batch's `y_lb`.
        corrects_class_prior: True if its predictions assume equally frequent classes.
        has_fixmatch_step: True if its step is FixMatch's, whose pseudo-labels another method may replace.
        has_cluster_heads: True if it has overclustering heads.
        keeps_weights_in_place: False if its step swaps the net's weights or buffers for others.
        supports_custom_loaders: False if it cannot train on the loaders that `Trainer.fit` is given.
        supports_imb_algorithm: False for a base algorithm that no `imb_algorithm` can be combined with.
        supports_detached_weak_view: Whether no loss needs gradients through `x_ulb_w`. None keeps the value of the
            base classes or, if the class defines `train_step`, leaves `detach_weak` off unless a user sets it.
        supports_cuda_graphs: True if its step reads no Python value that changes between steps.
    """

    requires_labels: bool = True
    requires_all_classes: bool = False
    uses_unlabeled_data: bool = True
    uses_hidden_labels: bool = False
    unlabeled_views: UnlabeledViews = "weak_and_strong"
    uses_strong_labeled_view: bool = False
    mixes_labels: bool = False
    corrects_class_prior: bool = False
    has_fixmatch_step: bool = False
    has_cluster_heads: bool = False
    keeps_weights_in_place: bool = True
    supports_custom_loaders: bool = True
    supports_imb_algorithm: bool = True
    supports_detached_weak_view: bool | None = None
    supports_cuda_graphs: bool = False


# The identity of `combine_traits`: a class that adds nothing to the step.
NEUTRAL_TRAITS = AlgorithmTraits(supports_detached_weak_view=True, supports_cuda_graphs=True)

_ATTACHED = AlgorithmTraits(supports_detached_weak_view=False)
_DETACHED = AlgorithmTraits(supports_detached_weak_view=True)
_SUPERVISED = replace(_ATTACHED, uses_unlabeled_data=False, unlabeled_views="none", supports_cuda_graphs=True)
_IMBALANCED = replace(_DETACHED, corrects_class_prior=True)

BUILTIN_TRAITS: dict[str, AlgorithmTraits] = {
    "fixmatch": replace(NEUTRAL_TRAITS, has_fixmatch_step=True),
    "supervised": _SUPERVISED,
    "supervised_la": _SUPERVISED,
    "fullysupervised": replace(_SUPERVISED, uses_hidden_labels=True),
    "fullysupervised_la": replace(_SUPERVISED, uses_hidden_labels=True),
    **dict.fromkeys(["adamatch", "dash", "flexmatch", "freematch", "softmatch", "uda"], _DETACHED),
    **dict.fromkeys(["crmatch", "simmatch"], _ATTACHED),
    **dict.fromkeys(["pseudolabel", "vat"], replace(_ATTACHED, unlabeled_views="weak")),
    **dict.fromkeys(["pimodel", "meanteacher"], replace(_ATTACHED, unlabeled_views="two_weak")),
    "comatch": replace(_ATTACHED, unlabeled_views="two_strong"),
    "defixmatch": replace(_ATTACHED, uses_strong_labeled_view=True),
    "mixmatch": replace(_ATTACHED, unlabeled_views="two_weak", mixes_labels=True),
    "remixmatch": replace(_ATTACHED, unlabeled_views="two_strong_and_rotation", mixes_labels=True),
    "foc": replace(_ATTACHED, requires_labels=False, has_cluster_heads=True, supports_imb_algorithm=False),
    **dict.fromkeys(["abc", "adsh", "darp", "debiaspl", "saw"], _IMBALANCED),
    "daso": replace(_IMBALANCED, keeps_weights_in_place=False),
    "cossl": replace(_IMBALANCED, keeps_weights_in_place=False, requires_all_classes=True),
    **dict.fromkeys(
        ["crest", "crest+", "tras"], replace(_IMBALANCED, requires_all_classes=True, supports_custom_loaders=False)
    ),
}

# USB's datasets choose their views by an algorithm's name, which is their `alg` attribute.
_DATASET_ALGS: dict[UnlabeledViews, str] = {
    "none": "supervised",
    "weak": "pseudolabel",
    "two_weak": "pimodel",
    "two_strong": "comatch",
    "two_strong_and_rotation": "remixmatch",
}
DEFAULT_DATASET_ALG, STRONG_LABELED_DATASET_ALG = "fixmatch", "defixmatch"


def get_base_algorithm_name(name: str) -> str:
    """Return the algorithm that `name` adds overclustering heads to, such as `fixmatch` for `fixmatch_foc`."""
    return name.removesuffix(FOC_SUFFIX)


def add_cluster_head_traits(traits: AlgorithmTraits) -> AlgorithmTraits:
    """Return the traits of `<base>_foc`, given the `traits` of its base algorithm."""
    return replace(traits, has_cluster_heads=True, supports_cuda_graphs=False)


def get_builtin_traits(name: str) -> AlgorithmTraits:
    """Return the traits of the algorithm `name` without importing USB. A plugin's name gets the defaults."""
    traits = BUILTIN_TRAITS.get(base_name := get_base_algorithm_name(name), AlgorithmTraits())
    return traits if base_name == name else add_cluster_head_traits(traits)


def combine_traits(all_traits: Iterable[AlgorithmTraits]) -> AlgorithmTraits:
    """Return the traits of a class that derives from algorithms with `all_traits`.

    Each trait takes the first value that differs from `NEUTRAL_TRAITS`, except that False overrides None.
    """
    combined, neutral = asdict(NEUTRAL_TRAITS), asdict(NEUTRAL_TRAITS)
    for traits in all_traits:
        for name, value in asdict(traits).items():
            if value != neutral[name] and combined[name] in (neutral[name], None):
                combined[name] = value
    return AlgorithmTraits(**combined)


def get_dataset_alg(name: str, traits: AlgorithmTraits) -> str:
    """Return the `alg` for which a dataset gives the views of the algorithm `name`, which has `traits`."""
    if traits.uses_hidden_labels:
        return "fullysupervised"
    return _DATASET_ALGS.get(traits.unlabeled_views, get_base_algorithm_name(name))


def get_method_name(values: Mapping[str, object]) -> str:
    """Return the name that `--method` would take for a run with the settings `values`."""
    name = str(values.get("imb_algorithm") or values.get("algorithm", DEFAULT_ALGORITHM))
    if name in ("simis", "simis_la"):  # One setting turns either into the other.
        return "simis_la" if values.get("simis_la", name == "simis_la") else "simis"
    return name
