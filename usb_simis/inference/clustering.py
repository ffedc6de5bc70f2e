"""Assigns each image a cluster, a class and an ambiguity, and writes their gallery."""

import logging
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ..atomic import check_writable
from ..data.annotations import build_vote_matrix, count_votes, rename_classes
from ..data.readers.detection import read_data, resolve_existing_path
from ..data.readers.file_listing import is_image
from ..errors import InputError
from ..reports.gallery import GalleryData, can_write_gallery, write_gallery
from ..runs.model_file import ModelMetadata
from ..settings.schema import TableSettings
from .inputs import list_images
from .network import Network
from .prediction import compute_image_outputs

logger = logging.getLogger(__name__)


def write_clusters(network: Network, source: Path, output_directory: Path, settings: TableSettings) -> Path:
    """Write the gallery of `network` for the images of `source` into `output_directory`, and return its page.

    Tables are read with `settings`. `Model.cluster` documents the errors.
    """
    check_writable(output_directory, is_directory=True)
    metadata, heads = network.metadata, network.heads
    if heads is None:
        raise InputError(f"the model has no clusters: it was trained with {metadata.method}. Use --method fixmatch_foc")
    if not can_write_gallery(output_directory, [str(source)]):
        raise InputError(
            f"{output_directory} contains a gallery whose tables you have edited, or other files with the same names. "
            "Choose another --out"
        )
    names, paths = zip(*list_images(source, settings), strict=True)
    infos, logits, assignments = compute_image_outputs(network, paths, "Clustering")
    assert assignments is not None
    failures = [(name, info.error) for name, info in zip(names, infos, strict=True) if info.error]
    if failures:
        logger.warning("%d images could not be read, such as %s: %s", len(failures), *failures[0])
    if len(failures) == len(names):
        raise InputError(f"{source} has no image that can be read")
    readable_indices = np.flatnonzero([not info.error for info in infos])
    readable_paths, source = [paths[index] for index in readable_indices], resolve_existing_path(source)
    gallery = GalleryData(
        root=str(source if source.is_dir() else source.parent),
        names=[names[index] for index in readable_indices],
        images=readable_paths,
        classes=metadata.classes,
        cluster_classes=heads.classes.cpu().numpy(),
        assignments=assignments.select_images(readable_indices),
        probabilities=logits.softmax(1).numpy()[readable_indices],
        votes=_read_votes(source, readable_paths, settings, metadata),
        resize_spec=network.resize_spec,
        failures=failures,
    )
    return write_gallery(output_directory, gallery)


def _read_votes(
    source: Path, image_paths: Sequence[str], settings: TableSettings, metadata: ModelMetadata
) -> NDArray[np.float32]:
    """Return the (N, K) votes or labels that `source` has for `image_paths` and the model's classes, or zeros."""
    votes_by_path = {}
    if not is_image(source.name):
        try:
            votes_by_path = {path: votes for (_, path), votes in count_votes(read_data(source, settings))[0].items()}
        except InputError as error:
            logger.warning("The gallery shows no labels or votes: %s", error)
    vote_counts = [rename_classes(votes_by_path.get(path, Counter()), metadata.renamed) for path in image_paths]
    return build_vote_matrix(vote_counts, {name: label for label, name in enumerate(metadata.classes)})
