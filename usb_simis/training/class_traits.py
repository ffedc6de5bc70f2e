"""Finds the algorithm classes that settings name, and the traits of any such class."""

import inspect
from dataclasses import replace

from semilearn.core import AlgorithmBase, ImbAlgorithmBase
from semilearn.core.utils import ALGORITHMS, IMB_ALGORITHMS

from ..errors import InputError, build_unknown_name_error
from ..settings.schema import Settings
from ..settings.traits import BUILTIN_TRAITS, NEUTRAL_TRAITS, AlgorithmTraits, combine_traits
from .method import Method

REGISTRIES = {"imb_algorithm": IMB_ALGORITHMS, "algorithm": ALGORITHMS}
_BUILTIN_PACKAGES = ("semilearn.", "usb_simis.")  # A plugin may register its own class under a built-in name.


def find_algorithm_classes(settings: Settings) -> dict[str, type[AlgorithmBase]]:
    """Map the `imb_algorithm` of `settings`, if it has one, and then its `algorithm` to their classes."""
    classes = {}
    for key, other_key in zip(REGISTRIES, reversed(REGISTRIES), strict=True):
        name = getattr(settings, key)
        if name in REGISTRIES[key]:
            classes[name] = REGISTRIES[key][name]
        elif name in REGISTRIES[other_key]:
            raise InputError(f"'{name}' is an {other_key}, and it is set as {key}")
        elif name is not None:
            raise build_unknown_name_error(key, name, REGISTRIES[key].keys())
    return classes


def get_class_traits(algorithm_class: type, name: str | None = None) -> AlgorithmTraits:
    """Return the traits of `algorithm_class`, which is registered as `name`.

    They are those of the built-in table, or those that the class declares, or else those of its base classes. What a
    base class says about its step is not inherited by a class that changes the step.
    """
    if algorithm_class in (AlgorithmBase, ImbAlgorithmBase, Method):
        return NEUTRAL_TRAITS
    if algorithm_class.__module__.startswith(_BUILTIN_PACKAGES):
        for builtin_name in [name] if name else BUILTIN_TRAITS:
            classes = [registry[builtin_name] for registry in REGISTRIES.values() if builtin_name in registry]
            if builtin_name in BUILTIN_TRAITS and algorithm_class in classes:
                return BUILTIN_TRAITS[builtin_name]
    members, bases = vars(algorithm_class), algorithm_class.__bases__
    traits = combine_traits(get_class_traits(base) for base in bases if issubclass(base, AlgorithmBase))
    if "train_step" in members:
        parameters = inspect.signature(members["train_step"]).parameters
        traits = replace(
            traits,
            uses_unlabeled_data=not parameters.keys() <= {"self", "idx_lb", "x_lb", "y_lb"},
            unlabeled_views="weak_and_strong",
            has_fixmatch_step=False,
            supports_detached_weak_view=None,
        )
    if isinstance(declared := members.get("traits"), AlgorithmTraits):
        is_undecided = declared.supports_detached_weak_view is None
        detaches = (traits if is_undecided else declared).supports_detached_weak_view
        return replace(declared, supports_detached_weak_view=detaches)
    if any(map(inspect.isfunction, members.values())):
        # USB's imbalanced algorithms all correct for the prior, and a plain one has no way to say otherwise.
        is_plain_imbalanced = issubclass(algorithm_class, ImbAlgorithmBase) and not issubclass(algorithm_class, Method)
        corrects_class_prior = traits.corrects_class_prior or is_plain_imbalanced
        traits = replace(traits, supports_cuda_graphs=False, corrects_class_prior=corrects_class_prior)
    return replace(traits, uses_hidden_labels=False)
