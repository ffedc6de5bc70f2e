"""What votes and overclustering heads add to a finished run's results."""

from itertools import count

import numpy as np
from numpy.typing import NDArray

from ..functional.cluster_metrics import ClusterAssignments, Clustering, FuzzyMetrics, compute_fuzzy_metrics
from ..functional.ground_truth import GroundTruth
from ..reports.gallery import GalleryData, can_write_gallery, write_gallery
from ..reports.run_outputs import RunOutputs
from ..runs.csv_io import format_relative_path
from ..runs.directory import GALLERY
from ..runs.schemas import ClusterSummary
from .base import ManagedAlgorithm
from .encoding import encode_batches, encode_loaders, encode_training_sample
from .evaluation import build_stored_loader


class ClusterEvaluation:
    """The clusters of the finished `algorithm`.

    `assignments` is None unless it has overclustering heads and an image store, and then covers `used_indices`.
    """

    def __init__(self, algorithm: ManagedAlgorithm) -> None:
        self.algorithm, self.split, self.heads = algorithm, algorithm.run_data.split, algorithm.get_cluster_heads()
        self.cluster_classes = None if self.heads is None else self.heads.classes.cpu().numpy()
        self.assignments: ClusterAssignments | None = None
        if self.heads is not None and self.split is not None:
            subsets = [indices for indices in self.split.indices_by_split.values() if len(indices)]
            batches = (
                b for indices in subsets for b in encode_batches(algorithm, build_stored_loader(algorithm, indices))
            )
            self.used_indices = np.concatenate(subsets)
            self.assignments = ClusterAssignments.concatenate(
                [self.heads.assign_clusters(*batch[:2]) for batch in batches]
            )

    def _select_splits(self, *split_names: str) -> ClusterAssignments | None:
        if self.split is None or self.assignments is None:
            return None
        indices = np.concatenate([self.split.indices_by_split[name] for name in split_names])
        return self.assignments.select_images(np.isin(self.used_indices, indices))

    def compute_metrics(self, split_name: str, logits: NDArray[np.float32]) -> FuzzyMetrics:
        """Return the metrics of votes and clusters on `split_name`, for which the model has `logits`."""
        if self.split is not None:
            truth = self.split.get_ground_truth(self.split.indices_by_split[split_name])
            return compute_fuzzy_metrics(truth, logits, self._select_splits(split_name), self.cluster_classes)
        if self.heads is None:
            return {}
        # In a pass of its own, since a user's loader may shuffle.
        key = "eval" if split_name == self.algorithm.run_data.evaluation_split else "test"
        items = encode_loaders(self.algorithm, self.algorithm.loader_dict[key])
        assignments, is_known = self.heads.assign_clusters(items.features, items.logits), items.labels >= 0
        truth, probabilities = GroundTruth(items.labels[is_known]), items.probabilities[is_known]
        return compute_fuzzy_metrics(truth, probabilities, assignments.select_images(is_known), self.cluster_classes)

    def summarize_clusters(self) -> dict[str, ClusterSummary]:
        """Return the entry of results.json on the clusters of the training images, and log its warnings."""
        if self.heads is None or self.cluster_classes is None:
            return {}
        algorithm, names = self.algorithm, self.algorithm.run_data.classes
        assignments = self._select_splits("labeled", "unlabeled")
        assignments = assignments or self.heads.assign_clusters(*encode_training_sample(algorithm)[:2])
        clustering = Clustering(assignments.clusters, len(self.cluster_classes))
        usage, covered_labels = clustering.summarize_usage(), set(self.cluster_classes[clustering.sizes > 0].tolist())
        warnings = []
        if clustering.has_collapsed(len(names)):
            warnings.append(
                f"The clusters have collapsed: {usage['in_use']} of {clustering.cluster_count} are in use, "
                f"and the largest has {usage['largest_share']:.0%} of the images. "
                f"{_suggest_remedy(algorithm.saved_settings.get('foc_mi'))}"
            )
        counts = enumerate(algorithm.labeled_counts)
        if uncovered := [names[label] for label, label_count in counts if label_count and label not in covered_labels]:
            warnings.append(f"No cluster belongs to {', '.join(uncovered)}. Raise foc_clusters, or label more of them")
        for warning in warnings:
            algorithm.logger.warning(warning)
        classes = [names[label] for label in self.cluster_classes]
        return {"clusters": {"count": clustering.cluster_count, **usage, "classes": classes, "warnings": warnings}}

    def write_gallery(self, outputs: RunOutputs, input_paths: list[str]) -> str:
        """Write the gallery of `outputs`, and return its directory's name.

        The name is numbered if an earlier gallery has been edited, or contains one of `input_paths`.
        """
        assert self.assignments is not None and self.cluster_classes is not None
        split, indices, directory = outputs.split, self.used_indices, self.algorithm.run_directory
        names = (f"{GALLERY}_{number}".removesuffix("_1") for number in count(1))
        name = next(name for name in names if can_write_gallery(directory / name, input_paths))
        votes = (split.labels[indices, None] == np.arange(len(split.classes))).astype(np.float32)
        votes[np.isin(indices, split.unlabeled_only)] = 0  # Hidden labels stay hidden.
        gallery = GalleryData(
            root=split.root,
            names=[format_relative_path(split.names[index], split.root) for index in indices],
            images=[split.images[index] for index in indices],
            classes=split.classes,
            cluster_classes=self.cluster_classes,
            assignments=self.assignments,
            probabilities=(outputs.logits[indices] / outputs.temperature).softmax(1).numpy(),
            votes=votes if split.votes is None else split.votes[indices],
            resize_spec=outputs.resize_spec,
        )
        write_gallery(directory / name, gallery)
        return name


def _suggest_remedy(foc_mi: float | None) -> str:
    if foc_mi is None:
        return "The net tells few images apart: look for copies of one image, or train for longer"
    if not foc_mi:
        return "Set foc_mi=1, which spreads the images over them"
    return "Raise batch_size or foc_warmup, lower lr, or use fixmatch_foc"
