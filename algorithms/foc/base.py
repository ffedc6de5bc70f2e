"""What the methods with overclustering heads share: the heads, and the map from their clusters to classes."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from usb_simis.extension import Method
from usb_simis.functional.cluster_metrics import Clustering
from usb_simis.nets.cluster_heads import ClusterHeads, add_cluster_heads
from usb_simis.runs.model_file import HeadsMetadata
from usb_simis.training.encoding import EncodedItems, encode_training_sample
from usb_simis.training.types import NetInput

from .settings import ClusterSettings

_CLUSTERS_PER_CLASS = 6


class ClusteringMethod[SettingsT: ClusterSettings, HeadsT: ClusterHeads](Method[SettingsT]):
    """A method whose net has overclustering heads, as its `foc` attribute."""

    def get_heads_metadata(self) -> HeadsMetadata:
        """Return the description of the heads."""
        raise NotImplementedError

    def fit_heads(self, items: EncodedItems, is_final: bool) -> None:
        """Fit what the heads predict with to the training `items`. If `is_final`, it goes into the model file."""
        raise NotImplementedError

    def get_heads(self, model: nn.Module) -> HeadsT:
        """Return the heads of `model`, which is the training model or the EMA model."""
        return self.get_net(model).get_submodule("foc")  # type: ignore[return-value]

    def get_cluster_count(self) -> int:
        """Return `foc_clusters`, or its default."""
        return self.settings.foc_clusters or _CLUSTERS_PER_CLASS * self.num_classes

    def extend_net(self, net: nn.Module) -> None:
        """Add the heads to `net`."""
        add_cluster_heads(net, self.num_classes, **self.get_heads_metadata().model_dump())
        super().extend_net(net)

    def set_head_buffers(self, **buffers: Tensor) -> None:
        """Copy `buffers` into the heads of both models."""
        for model in (self.model, self.ema_model):
            for name, value in buffers.items():
                self.get_heads(model).get_buffer(name).copy_(value)

    def before_evaluation(self) -> None:
        """Fit the heads for an evaluation."""
        super().before_evaluation()
        self.update_heads(is_final=False)

    def update_heads(self, is_final: bool) -> None:
        """Call `fit_heads` with `is_final`, give each cluster a class, and log the clusters' usage."""
        items, heads = encode_training_sample(self), self.get_heads(self.ema_model)
        self.fit_heads(items, is_final)
        with torch.no_grad():
            items = items._replace(
                logits=heads(items.features).get("logits", items.logits)
            )  # Another head may predict now.
        clustering = Clustering(heads.assign_clusters(items.features, items.logits).clusters, len(heads.classes))
        self.set_head_buffers(classes=torch.from_numpy(clustering.assign_classes(items.labels, items.probabilities)))
        usage = clustering.summarize_usage()
        self.metrics_logger.log_metrics(
            {f"clusters/{key}": value for key, value in usage.items()},
            f"clusters at step {self.get_global_step()}: {usage['in_use']} of {clustering.cluster_count} in use, "
            f"and the largest has {usage['largest_share']:.0%}",
        )


def forward_batches(model: nn.Module, batches: Sequence[NetInput], key: str) -> Tensor:
    """Return the output `key` of `model` for all `batches`, from one pass unless their shapes differ, as text's do."""
    tensors = [batch for batch in batches if isinstance(batch, Tensor)]
    if len(tensors) == len(batches) and len({tensor.shape[1:] for tensor in tensors}) == 1:
        batches = [torch.cat(tensors)]
    return torch.cat([model(batch)[key] for batch in batches])
