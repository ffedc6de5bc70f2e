"""USB's own datasets, loaded as a pure function of the settings."""

import contextlib
import inspect
import random
from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
from semilearn.core.utils import build
from semilearn.datasets import utils
from semilearn.datasets.cv_datasets.food101 import get_food101
from torchvision import transforms

from ...data.decoding import ResizeSpec
from ...data.image_cache import decode_images
from ...data.source import Part, Source
from ...data.splitting import Split
from ...data.store import Store
from ...errors import InputError
from ...runs.model_file import Preprocessing
from ...scoped_patch import patch_temporarily
from ...settings.schema import Settings
from ...settings.traits import get_dataset_alg
from ..types import ArrayDataset, StateDict

ARRAY_DATASET_NAMES = ("cifar10", "cifar100", "stl10", "svhn")
NAMES = (
    *ARRAY_DATASET_NAMES,
    *("eurosat", "food101", "imagenet", "imagenet127", "semi_aves", "semi_aves_out", "tissuemnist"),
    *("aclImdb", "ag_news", "amazon_review", "dbpedia", "yahoo_answers", "yelp_review"),
    *("esc50", "fsdnoisy", "gtzan", "superbks", "superbsi", "urbansound8k"),
)


@contextlib.contextmanager
def _isolate_side_effects(seed: int) -> Iterator[Path]:
    """USB samples from the global generators, and writes files beside its package and in the working directory."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    random.seed(seed)
    np.random.seed(seed)
    try:
        with TemporaryDirectory() as path, contextlib.chdir(path), patch_temporarily(utils, base_dir=path):
            yield Path(path)
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def load_datasets(settings: Settings) -> tuple[StateDict, dict[str, Sequence[str] | Sequence[int]]]:
    """Return the datasets that USB's train.py makes for `settings`, and each split's paths or training set indices."""
    name = settings.dataset
    for key in ("labeled_fraction", "max_labels"):
        if getattr(settings, key):
            raise InputError(f"{key} does not apply to USB's '{name}'; set num_labels")
    if not (settings.fast and name in ARRAY_DATASET_NAMES):
        if settings.freeze_backbone or settings.frozen_net:
            raise InputError(f"a frozen backbone needs a folder, or {', '.join(ARRAY_DATASET_NAMES)} with fast=True")
        if settings.symmetry != "mirror":
            raise InputError(f"symmetry can only be mirror here: USB makes the views of '{name}'")
    load = _load_food101 if name == "food101" else inspect.unwrap(build.get_dataset)
    args, alg = Namespace(**settings.model_dump()), get_dataset_alg(settings.algorithm, settings.traits)
    with _isolate_side_effects(settings.seed) as directory:
        try:
            datasets = load(args, alg, name, args.num_labels, args.num_classes, args.data_dir, args.include_lb_to_ulb)
        except IndexError:  # USB indexes with an empty list.
            raise InputError(f"num_labels {args.num_labels} leaves '{name}' no labeled or no unlabeled items") from None
        except (OSError, RuntimeError, AssertionError) as error:
            raise InputError(f"dataset '{name}' did not load from {args.data_dir}: {error}") from None
        indices = {path.name.partition("_")[0]: np.load(path).tolist() for path in directory.rglob("*_idx.npy")}
    _check_sizes(datasets, indices, args)
    items_by_split: dict[str, Sequence[str] | Sequence[int]] = {}
    for split_name, prefix in (("labeled", "lb"), ("unlabeled", "ulb")):
        dataset = datasets[f"train_{prefix}"]
        if dataset is not None and len(dataset) and isinstance(dataset.data[0], str | Path):
            items_by_split[split_name] = [str(path) for path in dataset.data]
        elif prefix in indices and (prefix, name) != ("ulb", "stl10"):
            items_by_split[split_name] = indices[prefix]
    return datasets, items_by_split


def _load_food101(*arguments: object) -> StateDict:
    labeled_set, unlabeled_set, test_set = get_food101(*arguments)
    for dataset in (labeled_set, unlabeled_set):
        if dataset.strong_transform is False:  # GitHub's USB passes it in the wrong position.
            dataset.strong_transform = dataset.medium_transform
    return {"train_lb": labeled_set, "train_ulb": unlabeled_set, "eval": test_set, "test": None}


def _check_sizes(datasets: Mapping[str, ArrayDataset], indices: dict[str, list[int]], args: Namespace) -> None:
    """USB silently returns fewer items than were requested, and leaves classes with no label."""
    for prefix, size_key in (("lb", "num_labels"), ("ulb", "ulb_num_labels")):
        size, ratio = getattr(args, size_key), getattr(args, ratio_key := f"{prefix}_imb_ratio")
        if prefix in indices and size is not None:
            expected = size if ratio == 1 else sum(utils.make_imbalance_data(size, args.num_classes, ratio))
            if len(indices[prefix]) < expected:
                raise InputError(
                    f"{size_key} and {ratio_key} ask for {expected} items, "
                    f"and '{args.dataset}' can give {len(indices[prefix])}"
                )
    labels = np.asarray(datasets["train_lb"].targets, dtype=np.int64)
    class_count = max(labels.max(initial=0), np.max(datasets["eval"].targets)) + 1
    if class_count != args.num_classes:
        raise InputError(f"num_classes is {args.num_classes}, and '{args.dataset}' has {class_count} classes")
    if empty := sorted(set(range(args.num_classes)) - set(labels.tolist())):
        raise InputError(
            f"num_labels {args.num_labels} with lb_imb_ratio {args.lb_imb_ratio:g} leaves class {empty[0]} no label"
        )


def infer_preprocessing(evaluation_set: ArrayDataset, size: int) -> Preprocessing | None:
    """Return how `evaluation_set` makes an input of `size` pixels, or None for text and audio."""
    steps = {type(step): step for step in getattr(evaluation_set.transform, "transforms", [])}
    if (normalize := steps.get(transforms.Normalize)) is None:
        return None
    resize = np.max(steps[transforms.Resize].size) if transforms.Resize in steps else size
    return Preprocessing(size=size, resize=int(resize), fit="crop", mean=normalize.mean, std=normalize.std)


def convert_to_source(datasets: Mapping[str, ArrayDataset], classes: list[str]) -> Source:
    """Return USB's `datasets` of `classes` as a `Source`."""
    parts = [Part(datasets[name].data, datasets[name].targets) for name in ("train_lb", "train_ulb", "eval")]
    return Source(classes, parts[0], parts[1], test=parts[2])


def convert_to_split(datasets: Mapping[str, ArrayDataset], classes: list[str], size: int) -> Split:
    """Return the arrays of USB's `datasets` of `classes` as one store of images that are `size` pixels across."""
    subsets = [datasets[name] for name in ("train_lb", "train_ulb", "eval")]
    if subsets[0].data.shape[1:3] == (size, size):
        store = Store(np.ascontiguousarray(np.concatenate([subset.data for subset in subsets])))
    else:
        store = decode_images([image for subset in subsets for image in subset.data], ResizeSpec(size, "crop")).store
    labels = np.concatenate([subset.targets for subset in subsets]).astype(np.int64)
    labeled, unlabeled, test = np.split(np.arange(len(labels)), np.cumsum([len(subset) for subset in subsets[:2]]))
    return Split(classes, store, labels, [], labeled, unlabeled, test[:0], test, [])
