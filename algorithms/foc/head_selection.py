"""How FOC selects among its heads, and when it lowers its learning rate or stops. Test images take no part."""

from dataclasses import asdict

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment

from usb_simis.extension import StatefulHook
from usb_simis.functional.cluster_metrics import Clustering
from usb_simis.functional.metrics import ClassificationMetrics
from usb_simis.nets.cluster_heads import FOCHeads
from usb_simis.training.encoding import EncodedItems, encode_loaders
from usb_simis.training.types import StateDict

from .base import ClusteringMethod
from .schedule import Plateau
from .settings import FOCSettings

FOCBase = ClusteringMethod[FOCSettings, FOCHeads]


@torch.no_grad()
def match_classes(algorithm: FOCBase, items: EncodedItems) -> None:
    """Permute the outputs of each normal head of `algorithm` to match the labeled `items`.

    Mutual information leaves them in an arbitrary order.
    """
    heads, is_labeled = algorithm.get_heads(algorithm.ema_model), items.labels >= 0
    if is_labeled.any():
        orders = []
        for predicted in heads.compute_normal_head_logits(items.features).argmax(2).cpu().numpy()[is_labeled].T:
            metrics = ClassificationMetrics.from_predictions(items.labels[is_labeled], predicted, algorithm.num_classes)
            orders.append(linear_sum_assignment(metrics.confusion, maximize=True)[1])
        algorithm.set_head_buffers(order=heads.order.cpu().gather(1, torch.from_numpy(np.stack(orders))))


@torch.no_grad()
def select_heads(algorithm: FOCBase, items: EncodedItems) -> float | None:
    """Select the best head of each type of `algorithm` on the validation set, and return their mean score.

    The training `items` map clusters to classes. With no validation set, select by training loss, and return None.
    """
    heads = algorithm.get_heads(algorithm.ema_model)
    if algorithm.run_data.evaluation_split != "val":
        algorithm.set_head_buffers(chosen=heads.losses.argmin(1))
        return None
    validation = encode_loaders(algorithm, algorithm.loader_dict["eval"])
    normal_predictions = heads.compute_normal_head_logits(validation.features).argmax(2).cpu().numpy().T
    training_clusters, validation_clusters = (
        heads.compute_cluster_head_logits(subset.features).argmax(2).cpu().numpy().T for subset in (items, validation)
    )
    cluster_predictions = [
        Clustering(fitted, len(heads.classes)).assign_classes(items.labels, items.probabilities)[held_out]
        for fitted, held_out in zip(training_clusters, validation_clusters, strict=True)
    ]
    scores = [
        [
            ClassificationMetrics.from_predictions(
                validation.labels, predicted, algorithm.num_classes
            ).balanced_accuracy
            for predicted in predictions
        ]
        for predictions in (normal_predictions, cluster_predictions)
    ]
    best_scores, best_heads = torch.tensor(scores).max(1)
    algorithm.set_head_buffers(chosen=best_heads)
    return best_scores.mean().item()


class PlateauHook(StatefulHook[FOCBase]):
    """Counts the drops of the learning rate in `state`, and ends a run whose validation score has stalled."""

    def __init__(self) -> None:
        self.state = Plateau()

    def state_dict(self, algorithm: FOCBase) -> StateDict:
        """Return the plateau of `algorithm`."""
        return asdict(self.state)

    def load_state_dict(self, algorithm: FOCBase, state: StateDict) -> None:
        """Restore the plateau of `algorithm` from `state`."""
        self.state = Plateau(**state)

    def before_run(self, algorithm: FOCBase) -> None:
        """Keep a resumed `algorithm` stopped if it had stalled."""
        self.state = self.state if algorithm.it else Plateau()
        self._stop_if_stalled(algorithm, algorithm.it)

    def record_score(self, algorithm: FOCBase, score: float, first_step: int) -> None:
        """Record the validation `score` of `algorithm`. Steps before `first_step` do not count toward a plateau."""
        settings, step, previous_drops = algorithm.run_settings, algorithm.it + 1, self.state.drops
        plateau_steps = algorithm.settings.foc_plateau * settings.num_train_iter / settings.epoch
        self.state.record_score(step, score, plateau_steps, first_step)
        if self.state.drops > previous_drops:
            message = "No improvement on validation images since step %d: the learning rate drops tenfold"
            algorithm.logger.info(message, self.state.gained_at)
        self._stop_if_stalled(algorithm, step)

    def _stop_if_stalled(self, algorithm: FOCBase, step: int) -> None:
        steps = algorithm.num_train_iter = algorithm.run_settings.num_train_iter
        if self.state.stalled_for >= algorithm.settings.foc_stop * steps and step < steps:
            message = "No improvement on validation images since step %d: stopping at %d"
            algorithm.logger.info(message, self.state.gained_at, step)
            algorithm.num_train_iter = step  # USB's loop ends here.
