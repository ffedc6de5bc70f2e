"""Runs a `Network` over a stream of images, in batches."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from itertools import tee
from typing import NamedTuple

import torch
from torch import Tensor

from ..data.decoding import DecodedBatch, ImageInfo
from ..data.source import ImageLike
from ..data.splitting import describe_frames
from ..frozen.feature_cache import FeatureCache
from ..functional.cluster_metrics import ClusterAssignments
from ..nets.acceleration import keep_freed_memory
from ..progress import Progress
from ..runs.csv_io import Prediction
from .inputs import decode_inputs
from .network import Network

logger = logging.getLogger(__name__)


class ImageOutputs(NamedTuple):
    """The decoding `infos`, the (N, K) calibrated `logits` and any cluster `assignments` of N images.

    An image that could not be read has an error in its info, and meaningless outputs.
    """

    infos: list[ImageInfo]
    logits: Tensor
    assignments: ClusterAssignments | None


def stream_predictions(
    network: Network, items: Iterable[tuple[str, ImageLike]], with_probabilities: bool = False
) -> Iterator[Prediction]:
    """Yield the prediction of `network` for each (name, image) pair of `items`, reading only a few batches ahead.

    If `with_probabilities`, each prediction has the probability of every class.
    """
    classes, (name_items, image_items) = network.metadata.classes, tee(items)
    for infos, logits, _ in _stream_batch_outputs(network, (image for _, image in image_items)):
        probabilities = logits.softmax(1)
        confidences, labels = (values.tolist() for values in probabilities.max(1))
        for index, (info, (name, _)) in enumerate(zip(infos, name_items, strict=False)):
            if info.frame_count > 1:
                logger.warning("%s: %s", name, describe_frames(info))
            if info.error:
                yield Prediction(name, error=info.error)
                continue
            by_class = dict(zip(classes, probabilities[index].tolist(), strict=True)) if with_probabilities else None
            yield Prediction(name, classes[labels[index]], confidences[index], None, by_class)


def track_progress(predictions: Iterable[Prediction], total: int | None = None) -> Iterator[Prediction]:
    """Yield `predictions` while showing a progress bar. `total` is their number, if it is known."""
    with Progress("Predicting", total) as progress:
        for prediction in predictions:
            progress.advance(1)
            yield prediction


def compute_image_outputs(network: Network, images: Sequence[ImageLike], description: str) -> ImageOutputs:
    """Return the outputs of `network` for one or more `images`, while showing a progress bar named `description`."""
    batches = []
    with Progress(description, len(images)) as progress:
        for batch in _stream_batch_outputs(network, images, with_clusters=True):
            batches.append(batch)
            progress.advance(len(batch.infos))
    assignments = [batch.assignments for batch in batches if batch.assignments]
    return ImageOutputs(
        [info for batch in batches for info in batch.infos],
        torch.cat([batch.logits for batch in batches]),
        ClusterAssignments.concatenate(assignments) if assignments else None,
    )


def _stream_batch_outputs(
    network: Network, images: Iterable[ImageLike], with_clusters: bool = False
) -> Iterator[ImageOutputs]:
    keep_freed_memory()
    heads = network.heads if with_clusters else None
    for batch in decode_inputs(images, network.resize_spec, network.device.type):
        logits, net_outputs = _run_network(network, batch)
        assignments = heads.assign_clusters(net_outputs["feat"], net_outputs["logits"]) if heads else None
        yield ImageOutputs(batch.infos, logits.cpu(), assignments)


@torch.inference_mode()
def _run_network(network: Network, batch: DecodedBatch) -> tuple[Tensor, dict[str, Tensor]]:
    pixels = torch.from_numpy(batch.pixels).to(network.device)
    if network.frozen is None or network.metadata.frozen is None:
        return network.compute_outputs(pixels)
    # Training has already cached the tokens of its own images.
    tokens = torch.empty(len(pixels), network.frozen.backbone.output_dim, dtype=torch.half)
    is_uncached = torch.ones(len(pixels), dtype=torch.bool)
    for index, cached_tokens in FeatureCache(network.metadata.frozen.cache).get(batch.digests, 0).items():
        tokens[index], is_uncached[index] = torch.tensor(cached_tokens), False
    if is_uncached.any():
        tokens[is_uncached] = network.frozen.backbone(pixels[is_uncached]).half().cpu()
    return network.compute_outputs(pixels, tokens.to(pixels.device))
