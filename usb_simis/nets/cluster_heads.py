"""Overclustering heads for any net with USB's interface, for N images, D features, K classes and k clusters.

The heads are the net's `foc` submodule. The names of their layers and buffers are tensor names in model files.
"""

from typing import Literal, cast

import torch
from torch import Tensor, nn

from ..errors import InputError
from ..functional.cluster_metrics import ClusterAssignments
from ..functional.entropy import compute_normalized_entropy
from ..settings.schema import NetInput
from .sobel import add_sobel

_LOSS_EMA_DECAY = 0.98
_PROBABILITY_WEIGHT = 0.5  # Of the class probabilities in an embedding, relative to the features.
_CLUSTER_LOGIT_SCALE = 20


class ClusterHeads(nn.Module):
    """The base class of heads that assign clusters, given a net's (N, D) `features` and (N, K) `logits`."""

    classes: Tensor  # The class of each cluster.

    def __init__(self, cluster_count: int) -> None:
        super().__init__()
        self.register_buffer("classes", torch.zeros(cluster_count, dtype=torch.long))

    def compute_cluster_logits(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return the (N, k) logits of the clusters, from the net's `features` and `logits`."""
        raise NotImplementedError

    def compute_ambiguity(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return (N,) ambiguities in [0, 1] for `features` and `logits`. The default is the normalized entropy."""
        return compute_normalized_entropy(logits)

    @torch.no_grad()
    def assign_clusters(self, features: Tensor, logits: Tensor) -> ClusterAssignments:
        """Return the most probable cluster, its probability and the ambiguity for the net's `features` and `logits`."""
        confidence, clusters = self.compute_cluster_logits(features, logits).softmax(1).max(1)
        return ClusterAssignments(
            *(values.cpu().numpy() for values in (clusters, confidence, self.compute_ambiguity(features, logits)))
        )


class FOCHeads(ClusterHeads):
    """FOC's H normal heads and H overclustering heads, where H is `head_count`. One of each type predicts."""

    chosen: Tensor  # (2,): the indices of the normal head and the overclustering head that predict.
    losses: Tensor  # (2, H): the moving average of each head's loss.
    order: Tensor  # (H, K): for each normal head, the output index of each class.

    def __init__(self, feature_dim: int, num_classes: int, cluster_count: int, head_count: int) -> None:
        super().__init__(cluster_count)
        self.normal = nn.Linear(feature_dim, head_count * num_classes)
        self.overclustering = nn.Linear(feature_dim, head_count * cluster_count)
        self.dropout, self.detaches_features = nn.Dropout(0), False
        self.register_buffer("chosen", torch.zeros(2, dtype=torch.long))
        self.register_buffer("losses", torch.zeros(2, head_count))
        self.register_buffer("order", torch.arange(num_classes).repeat(head_count, 1))

    def compute_normal_head_logits(self, features: Tensor) -> Tensor:
        """Return the (N, H, K) logits of the normal heads for `features`, in class order."""
        logits = self.normal(features).unflatten(1, (len(self.order), -1))
        return cast(Tensor, logits.gather(2, self.order.expand_as(logits)))

    def compute_cluster_head_logits(self, features: Tensor) -> Tensor:
        """Return the (N, H, k) logits of the overclustering heads for `features`."""
        return cast(Tensor, self.overclustering(features).unflatten(1, (len(self.order), -1)))

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """Return the outputs for `features` to merge into the net's. The chosen normal head replaces its `logits`."""
        features = self.dropout(features.detach() if self.detaches_features else features)
        normal = self.compute_normal_head_logits(features)
        logits = normal.index_select(1, self.chosen[:1])[:, 0]
        return {"logits": logits, "normal_heads": normal, "cluster_heads": self.compute_cluster_head_logits(features)}

    def compute_cluster_logits(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return the (N, k) logits of the chosen overclustering head for `features`. `logits` are not used."""
        return self.compute_cluster_head_logits(features).index_select(1, self.chosen[1:])[:, 0]

    def update_losses(self, is_overclustering: bool, losses: Tensor) -> None:
        """Add the (H,) `losses` to the moving averages of the normal heads or, if `is_overclustering`, the others."""
        self.losses[int(is_overclustering)].lerp_(losses.detach(), 1 - _LOSS_EMA_DECAY)


class AmbiguityHeads(ClusterHeads):
    """A learned ambiguity output, and cluster centers in the joint space of features and class probabilities."""

    mean: Tensor  # (D,)
    whitening: Tensor  # (D, D)
    directions: Tensor  # (K, D): the normalized class means of the whitened labeled features.
    centres: Tensor  # (k, D + K)

    def __init__(self, feature_dim: int, num_classes: int, cluster_count: int) -> None:
        super().__init__(cluster_count)
        self.ambiguous = nn.Linear(feature_dim, 1)
        nn.init.zeros_(self.ambiguous.weight)
        self.register_buffer("mean", torch.zeros(feature_dim))
        self.register_buffer("whitening", torch.eye(feature_dim))
        self.register_buffer("directions", torch.zeros(num_classes, feature_dim))
        self.register_buffer("centres", torch.zeros(cluster_count, feature_dim + num_classes))

    def forward(self, features: Tensor) -> dict[str, Tensor]:
        """Return no outputs for `features`, because these heads do not change the net's."""
        return {}

    def whiten_features(self, features: Tensor) -> Tensor:
        """Return `features` centered, whitened and normalized."""
        return nn.functional.normalize((features - self.mean) @ self.whitening)

    def embed_images(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return (N, D + K) embeddings: the whitened `features`, followed by the weighted softmax of `logits`."""
        return torch.cat([self.whiten_features(features), _PROBABILITY_WEIGHT * logits.softmax(1)], dim=1)

    def compute_cluster_logits(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return the scaled negative squared distances of `features` and `logits` to `centres`, up to a constant."""
        embeddings = self.embed_images(features, logits)
        return _CLUSTER_LOGIT_SCALE * (2 * embeddings @ self.centres.T - self.centres.square().sum(1))

    def compute_ambiguity(self, features: Tensor, logits: Tensor) -> Tensor:
        """Return (learned output * entropy of `logits` * squared distance of `features` to the nearest class)^(1/4)."""
        distance = 1 - (self.whiten_features(features) @ self.directions.T).amax(1).clamp(0, 1)
        learned_output, entropy = self.ambiguous(features)[:, 0].sigmoid(), compute_normalized_entropy(logits)
        return cast(Tensor, (learned_output * entropy.clamp(0, 1) * distance**2) ** 0.25)


def _merge_head_outputs(net: nn.Module, _: object, outputs: object) -> object:
    """A forward hook. With `only_fc` or `only_feat`, `outputs` is a tensor, and is returned unchanged."""
    return outputs | net.get_submodule("foc")(outputs["feat"]) if isinstance(outputs, dict) else outputs


def add_cluster_heads(
    net: nn.Module, num_classes: int, kind: Literal["foc", "ambiguity"], clusters: int, heads: int, input: NetInput
) -> None:
    """Add heads to `net` as its `foc` submodule. The last four parameters are the stored fields of `HeadsMetadata`.

    Args:
        net: A net with USB's interface.
        num_classes: K.
        kind: "foc" for `FOCHeads`, or "ambiguity" for `AmbiguityHeads`.
        clusters: k.
        heads: The number of heads of each type in `FOCHeads`.
        input: Whether `net` takes RGB, Sobel gradients or both.

    Raises:
        InputError: `net` has no integer `num_features`, or has no RGB convolution to which Sobel can be added.
    """
    feature_dim = getattr(net, "num_features", None)
    if not isinstance(feature_dim, int):
        raise InputError(f"overclustering heads need the net's num_features, which {type(net).__name__} lacks")
    if input != "rgb":
        add_sobel(net, keeps_color=input == "both")
    if kind == "ambiguity":
        net.foc = AmbiguityHeads(feature_dim, num_classes, clusters)
    else:
        net.foc = FOCHeads(feature_dim, num_classes, clusters, heads)
        net.register_forward_hook(_merge_head_outputs)
