"""Updates the state that USB's methods derive from the labeled set when they are built."""

from collections.abc import Mapping

import numpy as np
import torch
from semilearn.core import AlgorithmBase
from semilearn.core.utils import ALGORITHMS, IMB_ALGORITHMS
from torch.nn.functional import normalize

from .base import ManagedAlgorithm
from .data.labeled_set import count_labels, get_labels
from .types import Loader


def synchronize_labeled_set(algorithm: AlgorithmBase, unchanged_count: int) -> None:
    """Tell `algorithm`, managed or not, that its labeled items after the first `unchanged_count` have changed."""
    dataset = algorithm.loader_dict["train_lb"].dataset
    counts = np.array(count_labels(dataset, algorithm.num_classes))
    algorithm.args.lb_dest_len = len(dataset)
    if isinstance(algorithm, ALGORITHMS["remixmatch"]):
        algorithm.hooks_dict["DistAlignHook"].p_target = torch.from_numpy(counts / counts.sum())
    if isinstance(algorithm, ALGORITHMS["simmatch"]):
        _resize_simmatch_bank(algorithm, torch.from_numpy(get_labels(dataset)), unchanged_count)
    if isinstance(algorithm, IMB_ALGORITHMS["abc"]):
        vars(algorithm)["lb_class_dist"] = torch.from_numpy(counts.clip(1).min() / counts.clip(1))
    if isinstance(algorithm, IMB_ALGORITHMS["cossl"]):
        synchronize_cossl(algorithm, algorithm.loader_dict)
    if isinstance(algorithm, ManagedAlgorithm):
        algorithm.on_labeled_set_changed(unchanged_count)


def _resize_simmatch_bank(algorithm: AlgorithmBase, labels: torch.Tensor, unchanged_count: int) -> None:
    """A new item starts as SimMatch starts them all, with a random embedding that its first batch replaces."""
    bank, bank_labels = vars(algorithm)["mem_bank"], vars(algorithm)["labels_bank"]
    new_embeddings = normalize(torch.randn(len(bank), len(labels) - unchanged_count), dim=0).to(bank.device)
    vars(algorithm).update(
        mem_bank=torch.cat([bank[:, :unchanged_count], new_embeddings], dim=1),
        labels_bank=torch.cat([bank_labels[:unchanged_count], labels[unchanged_count:].to(bank.device)]),
        K=len(labels),
    )


def synchronize_cossl(algorithm: AlgorithmBase, loaders: Mapping[str, Loader]) -> None:
    """Make the class counts of CoSSL's `algorithm`, and the balanced one of its `loaders`, match the labeled set."""
    dataset, balanced_loader = loaders["train_lb"].dataset, loaders["tfe_train_lb"]
    counts = np.array(count_labels(dataset, algorithm.num_classes))
    vars(algorithm).update(lb_cnt_per_class=counts, mixup_prob=(1 - counts / counts.max()).tolist())
    vars(algorithm).pop("tfe_labeled_iter", None)
    balanced_loader.dataset.data, balanced_loader.dataset.targets = dataset.data, dataset.targets
    vars(balanced_loader)["sampler"].weights = torch.from_numpy(1 / counts[get_labels(dataset)])
