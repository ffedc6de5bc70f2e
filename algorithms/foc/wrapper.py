"""`<base>_foc`: clusters and an ambiguity output for any algorithm, after DC3 (github.com/Emprime/dc3)."""

import warnings
from contextlib import nullcontext
from functools import wraps
from inspect import signature

import torch
from semilearn.core import AlgorithmBase
from semilearn.core.utils import ALGORITHMS
from sklearn.cluster import KMeans
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle

from usb_simis.functional import prototypes
from usb_simis.integration.patching import observe_base_algorithms
from usb_simis.nets.cluster_heads import AmbiguityHeads
from usb_simis.runs.model_file import HeadsMetadata
from usb_simis.settings.traits import FOC_SUFFIX, add_cluster_head_traits
from usb_simis.training.class_traits import get_class_traits
from usb_simis.training.encoding import EncodedItems
from usb_simis.training.types import StateDict, StepOutput

from .base import ClusteringMethod, forward_batches
from .feature_capture import FeatureCapture
from .losses import compute_ambiguity_loss
from .settings import OverclusteredSettings

_RESTART_COUNT, _MAX_RESTARTED_CLUSTERS = 3, 200  # With more clusters, each start of k-means takes many seconds.
_QUICK_KMEANS_OPTIONS = {"init": "random", "n_init": 1, "max_iter": 5}
_UNUSED_CENTER = 100.0  # No image is near it.


class Overclustered(ClusteringMethod[OverclusteredSettings, AmbiguityHeads]):
    """A base class that precedes the base algorithm, and adds the ambiguity loss to its step."""

    def get_heads_metadata(self) -> HeadsMetadata:
        """Return the description of the heads."""
        return HeadsMetadata(kind="ambiguity", clusters=self.get_cluster_count())

    def set_model(self) -> nn.Module:
        """Return the base algorithm's model."""
        model = super().set_model()
        if self.distributed_context.is_distributed:
            model.register_forward_hook(_add_heads_to_outputs)
        return model

    def run_step(self, **batch: Tensor) -> StepOutput:
        """Return the base algorithm's step on `batch`, with the ambiguity loss. A subclass's `train_step` calls it."""
        settings, base_step = self.settings, super().train_step
        if "x_ulb_w" not in batch or not settings.foc_ambiguity:
            return base_step(**batch)
        net, batches = self.get_net(self.model), [batch["x_lb"], batch["x_ulb_w"]]
        with (
            FeatureCapture(net) as capture,
            self._damp_loss(capture, batches[1]) if settings.foc_damping else nullcontext(),
        ):
            out_dict, log_dict = base_step(**batch)
        trains_net = not settings.foc_detach
        captured = [features for x in batches if (features := capture.find_features(x, trains_net)) is not None]
        with torch.set_grad_enabled(trains_net):
            features = (torch.cat(captured) if len(captured) == 2 else forward_batches(net, batches, "feat")).float()
        with torch.no_grad():
            logits = net(features[len(batch["y_lb"]) :], only_fc=True)
        loss = compute_ambiguity_loss(
            self.get_heads(net).ambiguous(features)[:, 0], logits, settings.foc_ambiguous_share
        )
        out_dict["loss"] = out_dict["loss"] + settings.foc_ambiguity * loss
        return out_dict, log_dict | {"train/ambiguity_loss": loss.item()}

    def _damp_loss(self, capture: FeatureCapture, unlabeled_batch: Tensor) -> RemovableHandle:
        """Weight each item of the step's first `consistency_loss` on `unlabeled_batch` down by its ambiguity."""

        def add_weights(
            loss: nn.Module, args: tuple[object, ...], kwargs: StateDict
        ) -> tuple[tuple[()], StateDict] | None:
            arguments, features = (
                signature(loss.forward).bind(*args, **kwargs).arguments,
                capture.find_features(unlabeled_batch),
            )
            if features is None or len(features) != len(arguments["logits"]):
                return None
            handle.remove()
            ambiguity = self.get_heads(self.model).ambiguous(features.float())[:, 0].detach().sigmoid()
            weights, mask = 1 - self.settings.foc_damping * ambiguity, arguments.get("mask")
            return (), arguments | {"mask": weights if mask is None else mask * weights}

        handle = self.consistency_loss.register_forward_pre_hook(add_weights, with_kwargs=True)
        return handle

    def before_saving(self) -> None:
        """Fit the final clusters."""
        super().before_saving()
        self.update_heads(is_final=True)

    @torch.no_grad()
    def fit_heads(self, items: EncodedItems, is_final: bool) -> None:
        """Fit the centers to `items` by k-means. Training never reads them, so it is brief unless `is_final`."""
        heads, features, is_labeled = (
            self.get_heads(self.ema_model),
            items.features.cpu(),
            torch.from_numpy(items.labels >= 0),
        )
        labels = torch.from_numpy(items.labels)[is_labeled]
        self.set_head_buffers(mean=features.mean(0))
        if not self.run_settings.freeze_backbone:  # Cached features are already whitened.
            self.set_head_buffers(
                whitening=prototypes.fit_prototypes(features[is_labeled, None], labels, self.num_classes).whitening
            )
        whitened = heads.whiten_features(items.features).cpu()[is_labeled]
        self.set_head_buffers(directions=prototypes.compute_class_directions(whitened, labels, self.num_classes))
        embeddings = heads.embed_images(items.features, items.logits).cpu()
        centers = torch.full(heads.centres.shape, _UNUSED_CENTER)
        count = min(len(centers), len(embeddings))
        options = (
            {"n_init": _RESTART_COUNT if count <= _MAX_RESTARTED_CLUSTERS else 1} if is_final else _QUICK_KMEANS_OPTIONS
        )
        with warnings.catch_warnings(action="ignore"):  # The run reports the clusters in use itself.
            kmeans = KMeans(count, random_state=self.run_settings.seed, **options).fit(embeddings.numpy())
        centers[:count] = torch.from_numpy(kmeans.cluster_centers_)
        self.set_head_buffers(centres=centers)


def _add_heads_to_outputs(model: nn.Module, _: object, outputs: object) -> object:
    """DistributedDataParallel averages only the gradients of the weights that an output depends on."""
    weights = [weight.view(-1) for name, weight in model.named_parameters() if "foc." in name]
    return outputs | {"foc": torch.cat(weights)} if isinstance(outputs, dict) and model.training else outputs


@observe_base_algorithms
def _register_variant(name: str, base: object) -> None:
    if not (isinstance(base, type) and issubclass(base, AlgorithmBase)) or issubclass(base, ClusteringMethod):
        return

    @wraps(base.train_step)  # USB fills a batch from the signature of this method.
    def train_step(self: Overclustered, **batch: Tensor) -> StepOutput:
        return self.run_step(**batch)

    members = {"traits": add_cluster_head_traits(get_class_traits(base, name)), "train_step": train_step}
    ALGORITHMS[name + FOC_SUFFIX] = type(f"{base.__name__}FOC", (Overclustered, base), members)
