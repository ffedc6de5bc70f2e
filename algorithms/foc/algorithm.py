"""Fuzzy Overclustering (Schmarje et al., Sensors 21, 2021). With no labels it is IIC."""

from functools import cached_property
from itertools import repeat
from typing import NamedTuple

import numpy as np
import torch
from semilearn.core.utils import ALGORITHMS
from torch import Tensor
from torch.nn.functional import cross_entropy
from torch.optim.lr_scheduler import LambdaLR

from usb_simis.augmentation.transforms import Strength
from usb_simis.errors import InputError
from usb_simis.runs.model_file import HeadsMetadata
from usb_simis.training import checkpoint_keys
from usb_simis.training.data.labeled_set import get_labels
from usb_simis.training.encoding import EncodedItems, encode_training_sample
from usb_simis.training.types import NetInput, StateDict, StepOutput

from .base import forward_batches
from .head_selection import FOCBase, PlateauHook, match_classes, select_heads
from .loaders import BatchPlan, build_planned_loader, create_step_rng
from .losses import compute_inverse_cross_entropy, compute_mutual_information, count_unlabeled_in_batch
from .schedule import Phases
from .triplets import Indices, Triplets, TripletSampler, sample_uniformly

_IMAGE_STREAM, _LABELED_VIEW_STREAM, _UNLABELED_VIEW_STREAM = range(2, 5)


class StepSample(NamedTuple):
    """The `labeled` and `unlabeled` images of a step, and whether it trains the overclustering heads."""

    is_overclustering: bool
    labeled: Triplets
    unlabeled: Indices


@ALGORITHMS.register("foc")
class FOC(FOCBase):
    """Trains normal and overclustering heads alternately, on triplets of labeled images and pairs of unlabeled ones."""

    @cached_property
    def plateau_hook(self) -> PlateauHook:
        """The hook that lowers the learning rate. The optimizer needs it before the hooks are registered."""
        return PlateauHook()

    def get_heads_metadata(self) -> HeadsMetadata:
        """Return the description of the heads."""
        settings = self.settings
        return HeadsMetadata(
            kind="foc", clusters=self.get_cluster_count(), heads=settings.foc_heads, input=settings.foc_input
        )

    def set_hooks(self) -> None:
        """Register the plateau hook."""
        super().set_hooks()
        self.register_hook(self.plateau_hook, checkpoint_keys.FOC_PLATEAU)

    def set_optimizer(self) -> tuple[torch.optim.Optimizer, LambdaLR]:
        """Return the optimizer, and the run's schedule with `foc_heads_lr` and the drops on a plateau."""
        optimizer, scheduler = super().set_optimizer()

        def compute_lr_factor(step: int) -> float:
            if self.phases.get_phase(step) == "heads only":
                return self.settings.foc_heads_lr / (self.run_settings.lr or np.inf)
            return float(scheduler.lr_lambdas[0](step) / 10**self.plateau_hook.state.drops)

        return optimizer, LambdaLR(optimizer, compute_lr_factor)

    def set_data_loader(self) -> StateDict:
        """Return loaders that give exactly the images that each step's losses use."""
        loaders, settings, run_settings, split = (
            super().set_data_loader(),
            self.settings,
            self.run_settings,
            self.run_data.split,
        )
        self.sampler = TripletSampler(get_labels(self.dataset_dict["train_lb"]))
        self.unlabeled_count = len(split.unlabeled_only) if split else self.args.ulb_dest_len
        warmup = settings.foc_warmup if len(self.sampler.labels) else 1
        interval = settings.foc_turn * run_settings.num_train_iter / run_settings.epoch
        self.phases = Phases.from_fractions(run_settings.num_train_iter, warmup, settings.foc_heads_only, interval)
        self.images_per_step = run_settings.batch_size * (1 + run_settings.uratio)
        if warmup or settings.foc_mi:
            self._check_batch_size()
        loaders["train_lb"] = build_planned_loader(
            self, loaders["train_lb"], self._plan_labeled_batch, _LABELED_VIEW_STREAM
        )
        if "train_ulb" not in loaders:
            return loaders | {"train_ulb": repeat({})}
        loader = build_planned_loader(self, loaders["train_ulb"], self._plan_unlabeled_batch, _UNLABELED_VIEW_STREAM)
        return loaders | {"train_ulb": loader}

    def _check_batch_size(self) -> None:
        image_count, cluster_count = (
            self.images_per_step * self.distributed_context.world_size,
            self.get_cluster_count(),
        )
        if image_count < cluster_count:
            min_batch_size = -(-cluster_count * self.run_settings.batch_size // image_count)
            raise InputError(
                f"mutual information needs an image in each batch for each of the {cluster_count} clusters, and "
                f"batch_size x (1 + uratio) is {image_count}. Set batch_size={min_batch_size}, or "
                f"foc_clusters={image_count}, or use fixmatch_foc or the foc_light preset, which take any batch"
            )

    def sample_step(self, step: int) -> StepSample:
        """Return the images that the losses of `step` use."""
        settings, rng = self.settings, create_step_rng(self, step, _IMAGE_STREAM)
        is_warmup, labeled_count = self.phases.get_phase(step) == "warm-up", len(self.sampler.labels)
        has_mi_loss = is_warmup or settings.foc_mi > 0
        is_overclustering = self.phases.is_overclustering_step(step) and (has_mi_loss or settings.foc_inverse > 0)
        count = 0
        if not labeled_count or (is_overclustering and has_mi_loss):
            count = count_unlabeled_in_batch(
                self.images_per_step, labeled_count, self.unlabeled_count, settings.foc_unlabeled
            )
        unlabeled = np.tile(sample_uniformly(self.args.ulb_dest_len, count, rng), settings.foc_repeat)
        empty = unlabeled[:0]
        if not labeled_count:
            return StepSample(is_overclustering, Triplets(empty, empty, empty), unlabeled)
        is_balanced = settings.foc_balanced and not is_warmup
        anchors, same, other = self.sampler.sample_triplets(
            self.images_per_step - count, settings.foc_repeat, is_balanced, rng
        )
        has_inverse_loss = is_overclustering and not is_warmup and settings.foc_inverse > 0
        partners = same if settings.foc_class_pairs and not is_warmup else anchors
        labeled = Triplets(
            anchors, partners if has_mi_loss or has_inverse_loss else empty, other if has_inverse_loss else empty
        )
        return StepSample(is_overclustering, labeled, unlabeled)

    def _select_views(self, step: int) -> tuple[Strength, Strength, Strength]:
        """Return the supplement's g1, g2 and g3."""
        if self.settings.foc_views == "usb" or self.run_settings.freeze_backbone:
            return "weak", "strong", "unaugmented"
        return "crop" if self.phases.get_phase(step) == "warm-up" else "affine", "color", "unaugmented"

    def _plan_labeled_batch(self, step: int) -> BatchPlan:
        return {"x_lb": list(zip(self._select_views(step), self.sample_step(step).labeled, strict=True))}

    def _plan_unlabeled_batch(self, step: int) -> BatchPlan:
        (g1, g2, _), indices = self._select_views(step), self.sample_step(step).unlabeled
        return {"x_ulb_w": [(g1, indices)], "x_ulb_s": [(g2, indices)]}

    def train_step(
        self, x_lb: NetInput | None = None, x_ulb_w: NetInput | None = None, x_ulb_s: NetInput | None = None
    ) -> StepOutput:
        """Return the loss on the triplets `x_lb`, and on the pairs of `x_ulb_w` and `x_ulb_s`."""
        settings, sample, phase = self.settings, self.sample_step(self.it), self.phases.get_phase(self.it)
        if 0 < self.it == self.phases.warmup_end:
            match_classes(self, encode_training_sample(self, includes_unlabeled=False))
            self.distributed_context.broadcast_buffers(self.model, self.ema_model)
        heads = self.get_heads(self.model)
        heads.dropout.p, heads.detaches_features = settings.foc_dropout, phase == "heads only"
        batches = [x_lb] * bool(len(sample.labeled.anchor)) + [x_ulb_w, x_ulb_s] * bool(len(sample.unlabeled))
        key = "cluster_heads" if sample.is_overclustering else "normal_heads"
        logits = forward_batches(self.model, [batch for batch in batches if batch is not None], key)
        x1, x2, x3, u1, u2 = torch.split(logits, [*map(len, sample.labeled), *[len(sample.unlabeled)] * 2])

        terms: dict[str, tuple[float, Tensor]] = {}
        if mi_weight := 1 if phase == "warm-up" else settings.foc_mi:
            pairs = torch.cat([x1, u1]), torch.cat([x2, u2])
            terms["mi_loss"] = mi_weight, -compute_mutual_information(*pairs, self.distributed_context.all_reduce_sum)
        if len(x3):
            inverse_loss = (compute_inverse_cross_entropy(x1, x3) + compute_inverse_cross_entropy(x2, x3)) / 2
            terms["inverse_loss"] = settings.foc_inverse, inverse_loss.mean(0)
        if phase != "warm-up" and not sample.is_overclustering:
            labels = torch.from_numpy(self.sampler.labels[sample.labeled.anchor]).to(x1.device)
            sup_loss = cross_entropy(x1.mT, labels[:, None].expand(x1.shape[:2]), reduction="none")
            terms["sup_loss"] = settings.foc_ce, sup_loss.mean(0)
        losses = torch.stack([weight * term for weight, term in terms.values()]).sum(0)
        heads.update_losses(sample.is_overclustering, losses)
        log_dict = self.process_log_dict(**{name: term.mean().item() for name, (_, term) in terms.items()})
        return self.process_out_dict(loss=losses.mean()), log_dict

    def fit_heads(self, items: EncodedItems, is_final: bool) -> None:
        """Select the heads that predict, with the training `items`. `is_final` makes no difference."""
        if self.phases.get_phase(self.it) == "warm-up":
            match_classes(self, items)
        if (score := select_heads(self, items)) is not None:
            self.plateau_hook.record_score(
                self, self.distributed_context.broadcast_result(lambda: score), self.phases.heads_end
            )
