"""The frozen model: class prototypes of the labeled images' features, and their cross-validation."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from ..augmentation.dihedral import SYMMETRY_GROUPS
from ..data.decoding import ResizeSpec
from ..data.image_cache import decode_images
from ..data.splitting import Split
from ..data.store import Store, resize_stored_images
from ..functional import block_selection, expansion, prototypes
from ..functional.folds import NEVER_TRAINED, assign_folds
from ..nets import Classifier
from ..nets.devices import has_bfloat16, select_device
from ..settings.schema import Settings
from .backbone import Backbone
from .embedder import Embedder
from .grouping import build_folds
from .symmetry_detection import (
    EDGE_IMAGE_SIZE,
    EMBEDDED_TRANSFORMS,
    SymmetryResult,
    assign_symmetry_folds,
    detect_symmetry,
)

# By `feature_version`: the number of labeled images that are also embedded transformed, and its bounds for one class.
_TRANSFORMED_IMAGE_BUDGETS = {1: (3000, 10, 40), 2: (1000, 10, 20)}
_MAX_PROJECTION_IMAGES = 4096
_MAX_LABELS_WITH_VIEWS = 20_000  # With more labels, transformed views use memory and do not improve accuracy.
_CHUNK_SIZE = 2**14
_MAX_EXPANSION_IMAGES = 25_000


def load_backbone(settings: Settings) -> Backbone:
    """Return the `frozen_net` of `settings`, or else its `net`, as a frozen backbone on the run's device."""
    version = settings.feature_version
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(settings.seed)
        if settings.frozen_net:
            backbone = Backbone(settings.frozen_net, settings.frozen_size, version, True, settings.frozen_path)
        else:
            is_pretrained = bool(settings.use_pretrain)
            backbone = Backbone(settings.net, settings.img_size, version, is_pretrained, settings.pretrain_path)
    device = select_device(settings.device, settings.gpu)
    return backbone.to(device, torch.bfloat16 if settings.amp and has_bfloat16(device) else torch.float32)


class FrozenModel:
    """A prototype classifier on a frozen backbone. The constructor embeds the images of `split` and fits it.

    Attributes:
        features: (N, V, D) features of V views of the N labeled images.
        prototypes: The prototypes that predict. A method may replace them.
        validated_prototypes: The prototypes whose accuracy `out_of_fold_logits` estimates.
        scale: The factor from cosines to logits.
        folds: The cross-validation folds of the labeled images.
        notes: Messages about the folds, for the log.
        out_of_fold_logits: (N, K) logits from the other folds, which are valid where `folds.is_predictable`.
        symmetry_result: The configured or detected symmetry.
    """

    def __init__(self, backbone: Backbone, split: Split, resize_spec: ResizeSpec, settings: Settings) -> None:
        self.backbone, self.split, self.num_classes = backbone, split, len(split.classes)
        self.embedder = Embedder(backbone, resize_spec, split)
        self.labels = torch.from_numpy(split.labels[split.labeled])
        digests = [split.digests[index] for index in split.labeled]
        self._image_ids = torch.from_numpy(np.unique(digests, return_inverse=True)[1])
        self._sample_indices = self._select_transformed_sample(settings.feature_version)
        self._used_indices = np.unique(np.concatenate(list(split.indices_by_split.values())))
        self.embedder.fill_cache(self._used_indices)
        self.symmetry_result = SymmetryResult("none" if settings.symmetry in ("auto", None) else settings.symmetry)
        if len(split.labeled):
            self._fit_prototypes(resize_spec, settings)
        else:
            self.folds, self.notes = assign_folds(split.labeled, split.labeled, np.zeros(0, dtype=bool)), list[str]()
            self.features, self.scale = torch.zeros(0, 1, backbone.feature_dim), 0.0
            self.prototypes = prototypes.fit_unlabeled_prototypes(
                self.embedder(split.unlabeled[:_CHUNK_SIZE]), self.num_classes
            )
            self.out_of_fold_logits = torch.zeros(0, self.num_classes)
        self.validated_prototypes = self.prototypes
        is_included = torch.from_numpy(self.folds.indices != NEVER_TRAINED)
        if is_included.any() and not is_included.all():
            self.validated_prototypes = prototypes.fit_prototypes(
                self.features[is_included], self.labels[is_included], self.num_classes
            )

    def _fit_prototypes(self, resize_spec: ResizeSpec, settings: Settings) -> None:
        split, features = self.split, self.embedder(self.split.labeled)
        pixels = self._read_thumbnails(resize_spec, settings.feature_version)
        self.folds, self.notes = build_folds(split, features, pixels, self.labels)
        if self.backbone.output_dim > self.backbone.feature_dim:
            features = self._select_blocks(features)
        if settings.symmetry == "auto":
            self.symmetry_result = self._detect_symmetry(pixels)
        elif settings.frozen_net and settings.frozen_weight is None:  # The weight depends on the oriented classes.
            oriented_classes = self._detect_symmetry(pixels).oriented_classes
            self.symmetry_result = self.symmetry_result._replace(oriented_classes=oriented_classes)
        self.features = self._build_labeled_views(features)
        self.prototypes = prototypes.fit_prototypes(self.features, self.labels, self.num_classes)
        cosines = prototypes.compute_out_of_fold_cosines(
            self.features, self.labels, self.num_classes, torch.from_numpy(self.folds.indices)
        )
        is_scored = torch.from_numpy(self.folds.is_scored)
        self.scale = prototypes.fit_logit_scale(cosines[is_scored], self.labels[is_scored], split.labeled_counts)
        self.out_of_fold_logits = self.scale * cosines

    def _read_thumbnails(self, resize_spec: ResizeSpec, feature_version: int) -> Tensor:
        split = self.split
        if feature_version > 1 and split.store.item_shape[0] >= EDGE_IMAGE_SIZE:
            return torch.from_numpy(resize_stored_images(split.store, split.labeled, EDGE_IMAGE_SIZE))
        images = [split.images[index] for index in split.labeled]
        return torch.tensor(decode_images(images, resize_spec._replace(size=EDGE_IMAGE_SIZE)).store.pixels)

    def _select_blocks(self, last_block_features: Tensor) -> Tensor:
        """Make the embedder combine several blocks if that is more accurate, and return the labeled features."""
        training = np.union1d(self.split.labeled, self.split.unlabeled)
        tokens = self.embedder.read_tokens(training[:: 1 + len(training) // _MAX_PROJECTION_IMAGES])
        self.embedder.projection = block_selection.fit_block_projection(tokens, self.backbone.feature_dim)
        features, folds = self.embedder(self.split.labeled), torch.from_numpy(self.folds.indices)
        if block_selection.is_significantly_better(features, last_block_features, self.labels, folds):
            self.notes.append("The features combine several blocks of the backbone, which the labels favor")
            return features
        self.embedder.projection = None
        return last_block_features

    def cross_validate_expansion(self, fraction: float, repeat_count: int) -> None:
        """Update `out_of_fold_logits` and `validated_prototypes` for `expand_labeled_set`, which runs in each fold.

        `fraction` and `repeat_count` are the settings `simis_share` and `simis_repeat`.
        """
        unlabeled = np.union1d(self.split.unlabeled_only, self.split.labeled[self.folds.indices == NEVER_TRAINED])
        if not (len(unlabeled) and self.folds.is_scored.any()):
            return
        unlabeled_features = self.embedder(unlabeled[:: 1 + len(unlabeled) // _MAX_EXPANSION_IMAGES])

        def expand_prototypes(fitted: prototypes.Prototypes, is_training: Tensor) -> prototypes.Prototypes:
            whitened = fitted.whiten(torch.cat([self.features[is_training, 0], unlabeled_features]))
            space = expansion.EmbeddingSpace(whitened, self.scale)
            labels = self.labels[is_training]
            result = expansion.expand_labeled_set([space], labels, self.num_classes, fraction, repeat_count)
            return fitted._replace(directions=result.class_prototypes[0])

        folds = torch.from_numpy(self.folds.indices)
        fold_prototypes = prototypes.fit_prototypes_by_fold(self.features, self.labels, self.num_classes, folds)
        for is_held_out, fitted in fold_prototypes:
            expanded = expand_prototypes(fitted, ~is_held_out & (folds != NEVER_TRAINED))
            self.out_of_fold_logits[is_held_out] = self.scale * expanded.compute_cosines(self.features[is_held_out, 0])
        self.validated_prototypes = expand_prototypes(self.validated_prototypes, folds != NEVER_TRAINED)

    def get_scored_outputs(self) -> tuple[Tensor, Tensor]:
        """Return the out-of-fold logits and the labels of the images that are scored."""
        is_scored = torch.from_numpy(self.folds.is_scored)
        return self.out_of_fold_logits[is_scored], self.labels[is_scored]

    def _select_transformed_sample(self, feature_version: int) -> Tensor:
        """Return the indices into `labels` of the images that are also embedded under dihedral transforms."""
        budget, lower_bound, upper_bound = _TRANSFORMED_IMAGE_BUDGETS[feature_version]
        max_count = min(max(budget // self.num_classes, lower_bound), upper_bound)
        order = self._image_ids.argsort(stable=True)
        return torch.cat([order[self.labels[order] == label][:max_count] for label in range(self.num_classes)])

    def _detect_symmetry(self, pixels: Tensor) -> SymmetryResult:
        store_indices = self.split.labeled[self._sample_indices.numpy()]
        return detect_symmetry(
            lambda indices, transform_id: self.embedder(store_indices[indices.numpy()], transform_id),
            pixels[self._sample_indices].permute(0, 3, 1, 2),
            self.labels[self._sample_indices],
            assign_symmetry_folds(self.labels, self._image_ids)[self._sample_indices],
            self.split.classes,
        )

    def _build_labeled_views(self, untransformed_features: Tensor) -> Tensor:
        """Return (N, V, D) features. An image outside the sample repeats its untransformed view V times."""
        labeled, group = self.split.labeled, SYMMETRY_GROUPS[self.symmetry_result.symmetry]
        candidates = EMBEDDED_TRANSFORMS if len(labeled) <= _MAX_LABELS_WITH_VIEWS else ()
        transform_ids = [transform_id for transform_id in candidates if transform_id in group]
        features = untransformed_features[:, None].repeat(1, 1 + len(transform_ids), 1)
        for view, transform_id in enumerate(transform_ids, 1):
            features[self._sample_indices, view] = self.embedder(labeled[self._sample_indices.numpy()], transform_id)
        return features

    def _list_index_chunks(self) -> list[NDArray[np.int64]]:
        return np.split(self._used_indices, range(_CHUNK_SIZE, len(self._used_indices), _CHUNK_SIZE))

    def compute_logits(self) -> Tensor:
        """Return logits for each image in the split's store. An image that is in no split gets zeros."""
        logits = torch.zeros(len(self.split.labels), self.num_classes)
        for indices in self._list_index_chunks():
            logits[indices] = self.scale * self.prototypes.compute_cosines(self.embedder(indices))
        return logits

    def build_feature_store(self) -> Store:
        """Return the head's (V, D) input for each image in the split's store, as a store with the same indices."""
        head_inputs = torch.zeros(len(self.split.labels), *self.features.shape[1:], dtype=torch.half)
        for indices in self._list_index_chunks():
            head_inputs[indices] = self.prototypes.compute_head_input(self.embedder(indices))[:, None]
        head_inputs[self.split.labeled] = self.prototypes.compute_head_input(self.features)
        return Store(head_inputs.numpy())

    def build_head(self) -> Classifier:
        """Return a linear net for the features of `build_feature_store`, initialized from the prototypes."""
        net = Classifier(nn.Identity(), self.backbone.feature_dim, self.num_classes)
        weight = self.prototypes.directions * (self.scale / prototypes.HEAD_INPUT_NORM)
        net.classifier.load_state_dict({"weight": weight, "bias": torch.zeros(self.num_classes)})
        return net

    def compute_ensemble_weight(self) -> float:
        """Return the default `frozen_weight`: max(0.5, 1 - 2 * the smoothed cross-validation error rate).

        It is multiplied by the fraction of classes that do not depend on orientation, because pretraining makes a
        backbone nearly invariant to orientation.
        """
        logits, labels = self.get_scored_outputs()
        is_incorrect = logits.argmax(1) != labels
        weight = max(0.5, 1 - 2 * (int(is_incorrect.sum()) + 1) / (len(is_incorrect) + 2))
        return round(weight * (1 - len(self.symmetry_result.oriented_classes) / self.num_classes), 2)

    def state_dict(self) -> dict[str, Tensor]:
        """Return the tensors for the model file: the backbone, and the prototypes with `scale` in `directions`."""
        fitted = self.prototypes._replace(directions=self.scale * self.prototypes.directions)._asdict()
        projection = {} if self.embedder.projection is None else {"projection": self.embedder.projection}
        return self.backbone.state_dict(prefix="backbone.") | fitted | projection
