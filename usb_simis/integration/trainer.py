"""USB's Trainer on a managed run, with the user's own loaders."""

from dataclasses import replace
from typing import Any

from numpy.typing import NDArray
from scipy.special import softmax

from ..data.dataset import ImageDataset
from ..errors import InputError
from ..training.data.labeled_set import count_labels, get_labels, remove_added_items
from ..training.evaluation import compute_logits
from ..training.labeled_set_sync import synchronize_labeled_set
from ..training.lifecycle import RunLifecycle
from ..training.types import Loader


def fit_on_loaders(
    algorithm: RunLifecycle, train_lb_loader: Loader, train_ulb_loader: Loader | None, eval_loader: Loader | None
) -> None:
    """Train `algorithm` from step 0 on `train_lb_loader` and `train_ulb_loader`, and score it on `eval_loader`."""
    settings = algorithm.run_settings
    if not settings.traits.supports_custom_loaders:
        method = settings.imb_algorithm or settings.algorithm
        raise InputError(f"{method} cannot take loaders; name a dataset and call algorithm.train()")
    if not len(train_lb_loader.dataset) and settings.traits.requires_labels:
        raise InputError("the labeled set is empty, and only foc trains with no labels")
    loaders = {"train_lb": train_lb_loader, "train_ulb": train_ulb_loader, "eval": eval_loader}
    _attach_loaders(algorithm, {name: loader for name, loader in loaders.items() if loader is not None})
    algorithm.it = algorithm.start_epoch = algorithm.epoch = algorithm.best_it = 0
    algorithm.loaded_from = None
    algorithm.metrics_hook.reset_state()
    algorithm.train()


def _attach_loaders(algorithm: RunLifecycle, loaders: dict[str, Loader]) -> None:
    """Build again whatever the algorithm derived from its data, and keep its nets, optimizer and the user's hooks."""
    remove_added_items(loaders["train_lb"])
    labeled_set = loaders["train_lb"].dataset
    if getattr(labeled_set, "targets", None) is None:
        labeled_set.targets = get_labels(labeled_set)
    algorithm.run_data = replace(
        algorithm.run_data,
        datasets={
            name: getattr(loaders.get(name), "dataset", None) for name in ("train_lb", "train_ulb", "eval", "test")
        },
        evaluation_split="test",  # `eval_loader` may be the test set, so it must not select the model.
        items_by_split={},
        preprocessing=algorithm.run_data.preprocessing if isinstance(labeled_set, ImageDataset) else None,
        split=None,
    )
    algorithm.custom_loaders, algorithm.labeled_counts = loaders, count_labels(labeled_set, algorithm.num_classes)
    algorithm.dataset_dict = algorithm.set_dataset()
    algorithm.loader_dict = algorithm.set_data_loader()

    user_hooks = [(hook, hook.name, hook.priority) for hook in algorithm._hooks if hook not in algorithm.own_hooks]
    for hook in algorithm._hooks:
        del hook.priority
    algorithm._hooks = []
    algorithm.set_hooks()
    for hook, name, priority in user_hooks:
        algorithm.register_hook(hook, name, priority)
    synchronize_labeled_set(algorithm, 0)


def predict_loader(
    algorithm: RunLifecycle, data_loader: Loader, use_ema_model: bool = False, return_gt: bool = False
) -> tuple[NDArray[Any], ...]:
    """Return the predictions and probabilities of `algorithm` for `data_loader` and, with `return_gt`, the labels.

    They are those of the training model, unless `use_ema_model` is set.
    """
    logits, labels = compute_logits(algorithm, data_loader, use_ema_model)
    results = logits.argmax(1), softmax(logits, axis=1)
    return (*results, labels) if return_gt else results
