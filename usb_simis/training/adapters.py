"""What a few of USB's methods need in a managed run. Each adapter is a base class that precedes its method."""

import copy
from argparse import Namespace
from collections.abc import Callable, Sequence
from contextlib import nullcontext
from itertools import count
from logging import Logger

import numpy as np
import torch
from numpy.typing import NDArray
from semilearn.core.hooks import Hook, TimerHook
from semilearn.core.utils import ALGORITHMS, IMB_ALGORITHMS, TBLog
from semilearn.imb_algorithms.cossl.cossl import CoSSLParamUpdateHook
from semilearn.imb_algorithms.daso.utils import DASOFeatureQueue
from torch import Tensor
from torch.utils.data import DataLoader, RandomSampler, Subset

from ..errors import InputError
from ..scoped_patch import patch_temporarily
from . import checkpoint_keys
from .data.labeled_set import build_unaugmented_loader, get_labels
from .labeled_set_sync import synchronize_cossl
from .method import MethodBase, StatefulHook
from .types import NetBuilder, NetInput, StateDict


class _CoSSLAdapter(MethodBase):
    """Resumes exactly, and takes datasets that are smaller than a batch."""

    tfe_optimizer: torch.optim.Optimizer
    lb_cnt_per_class: Sequence[int]
    warm_epoch: int

    def set_data_loader(self) -> StateDict:
        loaders = super().set_data_loader()
        loaders["tfe_train_lb"].sampler.num_samples = loaders["tfe_train_lb"].batch_size
        loaders["tfe_train_ulb"] = _build_stateless_loader(loaders["tfe_train_ulb"])
        synchronize_cossl(self, loaders)
        return loaders

    def set_hooks(self) -> None:
        super().set_hooks()
        self.register_hook(TimerHook(), None, "LOW")  # CoSSL's update reads its timers.
        self.register_hook(_CoSSLUpdateHook(), checkpoint_keys.COSSL_UPDATE, "HIGHEST")


class _CoSSLUpdateHook(CoSSLParamUpdateHook, StatefulHook[_CoSSLAdapter]):
    """Initializes CoSSL's head once, on datasets of any size, and saves its optimizer."""

    IMPRINT_BATCH_SIZE = 100

    def __init__(self) -> None:
        self.has_started = False

    def state_dict(self, algorithm: _CoSSLAdapter) -> StateDict:
        return {"optimizer": algorithm.tfe_optimizer.state_dict(), "started": self.has_started}

    def load_state_dict(self, algorithm: _CoSSLAdapter, state: StateDict) -> None:
        algorithm.tfe_optimizer.load_state_dict(state["optimizer"])
        self.has_started = state["started"]

    def before_run(self, algorithm: _CoSSLAdapter) -> None:
        if len(set(algorithm.labeled_counts)) == 1 and algorithm.warm_epoch < algorithm.epochs:
            raise InputError("cossl needs a labeled set whose classes differ in size")

    def before_train_epoch(self, algorithm: _CoSSLAdapter) -> None:
        if self.has_started or algorithm.epoch != algorithm.warm_epoch:
            return
        self.has_started, proxy = True, copy.copy(algorithm)
        proxy.args, proxy.dataset_dict = copy.copy(algorithm.args), {}
        balanced_size = int(max(algorithm.lb_cnt_per_class)) * algorithm.num_classes
        batch_size = proxy.args.cossl_tfe_warm_bs = min(proxy.args.cossl_tfe_warm_bs, balanced_size)
        for name in ("train_lb", "train_ulb"):
            # CoSSL crashes on a last batch of one item, so such a batch gets a repeat of another.
            dataset = algorithm.dataset_dict[name]
            size = next(n for n in count(len(dataset)) if 1 not in (n % batch_size, n % self.IMPRINT_BATCH_SIZE))
            proxy.dataset_dict[name] = Subset(dataset, [index % len(dataset) for index in range(size)])
        super().before_train_epoch(proxy)


class _CRMatchAdapter(MethodBase):
    """Resumes exactly."""

    def set_data_loader(self) -> StateDict:
        loaders = super().set_data_loader()
        if "train_ulb_rot" in loaders:
            loaders |= {
                "train_ulb_rot": _build_stateless_loader(loaders["train_ulb_rot"]),
                "train_ulb_rot_iter": iter(()),
            }
        return loaders


def _build_stateless_loader(template_loader: DataLoader[object]) -> DataLoader[object]:
    """Return a loader with one batch per pass, which so keeps no state between steps."""
    attributes = vars(template_loader)
    dataset, batch_size = attributes["dataset"], attributes["batch_size"] or attributes["batch_sampler"].batch_size
    return DataLoader(dataset, batch_size, sampler=RandomSampler(dataset, True, batch_size))


class CPUFeatureQueue(DASOFeatureQueue):
    """DASO's queue, updated on the CPU. USB's keeps its features there, and waits for a GPU three times per class."""

    def enqueue(self, features: Tensor, labels: Tensor) -> None:
        """Add `features` to the queues of their `labels`."""
        self.prototypes = self.prototypes.cpu()
        super().enqueue(features.cpu(), labels.cpu())
        self.prototypes = self.prototypes.to(features.device)


class _DASOAdapter(MethodBase):
    queue: DASOFeatureQueue

    def __init__(self, args: Namespace, net_builder: NetBuilder, tb_log: TBLog | None, logger: Logger) -> None:
        super().__init__(args=args, net_builder=net_builder, tb_log=tb_log, logger=logger)
        self.queue = CPUFeatureQueue(self.num_classes, self.queue.feat_dim, self.queue.max_size)


class _ReMixMatchAdapter(MethodBase):
    """Skips the passes over the labeled batch and the second strong view, whose features only other methods read."""

    mixup_manifold: bool
    _unused_inputs: Sequence[object] = ()

    def process_batch(self, input_args: list[str] | None = None, **batch: NetInput | None) -> StateDict:
        arguments = [] if input_args is None else [input_args]  # ABC's `process_batch` takes none.
        process_batch: Callable[..., StateDict] = super().process_batch
        inputs = process_batch(*arguments, **batch)
        self._unused_inputs = [inputs.get("x_lb"), inputs.get("x_ulb_s_1")]
        return inputs

    def train(self) -> None:
        forward = self.model.forward

        def forward_used_input(inputs: NetInput, *args: object, **kwargs: object) -> object:
            is_unused = any(inputs is unused for unused in self._unused_inputs)
            return {"feat": None} if is_unused else forward(inputs, *args, **kwargs)

        with patch_temporarily(self.model, forward=forward_used_input) if self._can_skip_passes() else nullcontext():
            super().train()

    def _can_skip_passes(self) -> bool:
        """The features may be read by manifold MixUp, another `train_step`, or a hook of a user or a plugin."""
        has_usb_step = type(self).train_step is ALGORITHMS["remixmatch"].train_step
        is_built_in = all(type(hook).__module__.startswith(("semilearn.", "usb_simis.")) for hook in self._hooks)
        return self.run_settings.fast and has_usb_step and is_built_in and not self.mixup_manifold


class _DashAdapter(MethodBase):
    """Takes the first threshold from the training model's loss on the labeled set, as the paper does.

    USB takes it from the loss on the test set.
    """

    def warmup(self) -> None:
        dataset = self.loader_dict["train_lb"].dataset
        loader = build_unaugmented_loader(self, dataset, np.arange(len(dataset)), get_labels(dataset))
        with patch_temporarily(self, loader_dict=self.loader_dict | {"eval": loader}, ema_model=self.model):
            super().warmup()


class _CReSTAdapter(MethodBase):
    """Ranks classes by size, and resumes within any generation."""

    gen: int
    lb_class_dist: NDArray[np.float64]
    generation_pseudo_labels: Sequence[list[int]] = ()  # For each class, the unlabeled indices that it may take.
    resumed_generation = 0

    def register_hook(self, hook: Hook, name: str | None = None, priority: str | int = "NORMAL") -> None:
        if name not in ("CheckpointHook", "LoggingHook"):  # A managed run has its own, and CReST's logger crashes.
            super().register_hook(hook, name, priority)

    def get_split(
        self,
        items: object,
        labels: NDArray[np.int64],
        unlabeled: object,
        hidden_labels: object,
        by_class: Sequence[object] = (),
    ) -> tuple[object, object]:
        """USB takes a class's index for its rank by size, so it is given the classes in that order."""
        get_split: Callable[..., tuple[object, NDArray[np.int64]]] = super().get_split  # type: ignore[misc]
        if not by_class:
            return get_split(items, labels, unlabeled, hidden_labels, None)
        order = np.argsort(-self.lb_class_dist, kind="stable")
        with patch_temporarily(self, lb_class_dist=self.lb_class_dist[order]):
            items, ranks = get_split(
                items, order.argsort()[labels], unlabeled, hidden_labels, [by_class[c] for c in order]
            )
        return items, order[ranks]

    def get_save_dict(self) -> StateDict:
        return super().get_save_dict() | {checkpoint_keys.CREST_PSEUDO_LABELS: self.generation_pseudo_labels}

    def load_model(self, load_path: str) -> StateDict:
        checkpoint = super().load_model(load_path)
        if checkpoint["gen"] and checkpoint_keys.CREST_PSEUDO_LABELS not in checkpoint:
            raise InputError(f"{load_path} lacks the labeled set of its CReST generation. Use --overwrite")
        saved_indices = checkpoint.get(checkpoint_keys.CREST_PSEUDO_LABELS, ())
        self.pseudo_label_list = [np.array(indices, dtype=np.int64) for indices in saved_indices]
        self.resumed_generation = checkpoint["gen"]
        return checkpoint

    def re_init(self) -> None:
        """USB calls this before every generation but the first, and so would discard a resumed one's weights."""
        self.generation_pseudo_labels = [list(map(int, indices)) for indices in self.pseudo_label_list]
        if self.gen == self.resumed_generation:
            with torch.random.fork_rng(devices=[]):
                self.dataset_dict = self.set_dataset(self.pseudo_label_list)  # type: ignore[call-arg]
                self.loader_dict = self.set_data_loader()
        else:
            self.start_epoch = 0
            super().re_init()  # type: ignore[misc]


def list_adapters(classes: Sequence[type]) -> list[type]:
    """Return the adapters that the algorithm `classes` need."""
    adapted_classes = {
        _CoSSLAdapter: IMB_ALGORITHMS["cossl"],
        _CReSTAdapter: IMB_ALGORITHMS["crest"],
        _DASOAdapter: IMB_ALGORITHMS["daso"],
        _CRMatchAdapter: ALGORITHMS["crmatch"],
        _ReMixMatchAdapter: ALGORITHMS["remixmatch"],
        _DashAdapter: ALGORITHMS["dash"],
    }
    return [adapter for adapter, base in adapted_classes.items() if any(issubclass(cls, base) for cls in classes)]
