"""A model file as one module, from resized images to logits."""

from pathlib import Path

import torch
from torch import Tensor, nn

from ..augmentation.resize import resize_images
from ..augmentation.transforms import View
from ..data.decoding import ResizeSpec
from ..errors import InputError
from ..frozen.backbone import Backbone, project_tokens
from ..functional.prototypes import Prototypes
from ..nets import Classifier
from ..nets.cluster_heads import ClusterHeads, add_cluster_heads
from ..nets.factory import build_net, migrate_format_1_net_name
from ..nets.predictor import Predictor
from ..runs.model_file import DIGESTS_PREFIX, FrozenMetadata, ModelMetadata, read_model


class _FrozenModel(nn.Module):
    projection: Tensor | None

    def __init__(self, metadata: FrozenMetadata, weights: dict[str, Tensor]) -> None:
        super().__init__()
        self.backbone = Backbone(metadata.net, metadata.size, metadata.feature_version)
        self.feeds_net = metadata.weight is None
        self.register_buffer("projection", weights.get("projection"))
        for name in Prototypes._fields:
            self.register_buffer(name, weights[name])
        self.load_state_dict(weights)
        self.training_dtype = next(weights[name].dtype for name, _ in self.named_parameters())

    @property
    def prototypes(self) -> Prototypes:
        return Prototypes(*map(self.get_buffer, Prototypes._fields))


def _pop_tensors(weights: dict[str, Tensor], prefix: str) -> dict[str, Tensor]:
    return {name.removeprefix(prefix): weights.pop(name) for name in list(weights) if name.startswith(prefix)}


def _migrate_format_1_metadata(metadata: ModelMetadata) -> None:
    metadata.net = migrate_format_1_net_name(metadata.net)
    if metadata.frozen:
        metadata.frozen.net = migrate_format_1_net_name(metadata.frozen.net)
    if metadata.preprocessing:
        metadata.preprocessing.decoder_version = 1


class Network(nn.Module):
    """The model in the run directory or model file `run`, with its preprocessing and calibration."""

    def __init__(self, run: Path) -> None:
        super().__init__()
        weights, self.metadata = read_model(run)
        if self.metadata.format == 1:
            _migrate_format_1_metadata(self.metadata)
        metadata, preprocessing, num_classes = self.metadata, self.metadata.preprocessing, len(self.metadata.classes)
        if preprocessing is None:
            raise InputError(f"{run} was trained on text, audio or your own loaders, so it cannot read image files")
        self.resize_spec, self.size = ResizeSpec.from_preprocessing(preprocessing), preprocessing.size
        self.view = View("unaugmented", preprocessing.mean, preprocessing.std)
        frozen_weights, self.digests = _pop_tensors(weights, "frozen."), _pop_tensors(weights, DIGESTS_PREFIX)
        try:
            self.frozen = _FrozenModel(metadata.frozen, frozen_weights) if metadata.frozen else None
            if self.frozen and self.frozen.feeds_net:
                net: nn.Module = Classifier(nn.Identity(), self.frozen.backbone.feature_dim, num_classes)
            else:
                net = build_net(metadata.net, num_classes, img_size=self.size)
            if metadata.heads:
                add_cluster_heads(net, num_classes, **metadata.heads.model_dump())
            self.predictor = Predictor.from_weights(net, weights, metadata.frozen.weight if metadata.frozen else None)
        except (RuntimeError, KeyError) as error:
            raise InputError(f"the weights in {run} do not fit the net '{metadata.net}': {error}") from None
        self.eval().requires_grad_(False)

    @property
    def device(self) -> torch.device:
        """The device of the weights."""
        return self.predictor.offset.device

    @property
    def heads(self) -> ClusterHeads | None:
        """The overclustering heads, if the model has any."""
        return getattr(self.predictor.net, "foc", None) if self.metadata.heads else None

    def forward(self, pixels: Tensor) -> Tensor:
        """Return the calibrated logits for (N, S, S, 3) `pixels` from 0 to 255."""
        return self.compute_outputs(pixels)[0]

    def compute_outputs(self, pixels: Tensor, tokens: Tensor | None = None) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the calibrated logits for (N, S, S, 3) `pixels` from 0 to 255, and the net's own outputs.

        `tokens` are the frozen backbone's outputs, if they are already known.
        """
        frozen_logits = None
        if self.frozen is None:
            crop = slice(start := (self.resize_spec.size - self.size) // 2, start + self.size)
            inputs = self.view.normalize_only(pixels[:, crop, crop])
        else:
            tokens = self.frozen.backbone(pixels) if tokens is None else tokens
            features = project_tokens(tokens, self.frozen.projection, self.frozen.backbone.feature_dim)
            if self.frozen.feeds_net:
                inputs = self.frozen.prototypes.compute_head_input(features).float()
            else:
                inputs = self.view.normalize(resize_images(pixels.permute(0, 3, 1, 2), self.size))
                frozen_logits = self.frozen.prototypes.compute_cosines(features)
        outputs = self.predictor.net(inputs)
        return self.predictor.compute_logits(outputs, frozen_logits) / self.metadata.temperature, outputs
