"""A method with its own settings, state, second head and logit offset, written with `usb_simis.extension`."""

import torch
from pydantic import Field
from semilearn.algorithms.fixmatch import FixMatch
from semilearn.core.utils import ALGORITHMS
from torch import Tensor, nn

from usb_simis.extension import AlgorithmTraits, Method, MethodSettings, StatefulHook


class BalancedHeadSettings(MethodSettings):
    """Each field is a key in YAML files and on the command line."""

    balanced_head_momentum: float = Field(0.9, ge=0, lt=1)
    balanced_head_tau: float = Field(1.0, ge=0)


class ClassMassHook(StatefulHook["BalancedHead"]):
    """Keeps `mass`, the running mean of each class's fraction of the second head's targets."""

    def __init__(self, num_classes: int) -> None:
        self.mass = torch.full((num_classes,), 1 / num_classes)

    def state_dict(self, algorithm: BalancedHead) -> dict[str, Tensor]:
        """Return what a checkpoint of `algorithm` must contain."""
        return {"mass": self.mass}

    def load_state_dict(self, algorithm: BalancedHead, state: dict[str, Tensor]) -> None:
        """Restore `state` when `algorithm` resumes."""
        self.mass = state["mass"]

    def before_run(self, algorithm: BalancedHead) -> None:
        """Move the state to the device of `algorithm`."""
        self.mass = self.mass.to(algorithm.get_device())

    def after_train_epoch(self, algorithm: BalancedHead) -> None:
        """Add the state to the metrics of `algorithm`."""
        algorithm.metrics_logger.log_metrics({"balanced_head/mass": self.mass})


@ALGORITHMS.register("balanced_head")
class BalancedHead(Method[BalancedHeadSettings], FixMatch):
    """FixMatch with a second head, which learns the labels and the confident pseudo-labels and then predicts."""

    # No loss has a gradient through the weak view, so the run may skip that part of the backward pass.
    traits = AlgorithmTraits(supports_detached_weak_view=True)

    def extend_net(self, net: nn.Module) -> None:
        """Add the second head to `net`."""
        super().extend_net(net)
        net.balanced_head = nn.Linear(net.num_features, self.num_classes)

    def get_prediction_head(self, net: nn.Module) -> nn.Module:
        """Return the second head of `net`, for evaluation and for the model file."""
        return net.balanced_head

    def get_logit_offset(self) -> Tensor:
        """Return the offset that removes the class prior of the second head's targets."""
        return -self.settings.balanced_head_tau * self.mass_hook.mass.clamp(min=1e-6).log()

    def set_hooks(self) -> None:
        """Register the state."""
        super().set_hooks()
        self.mass_hook = ClassMassHook(self.num_classes)
        self.register_hook(self.mass_hook, "class_mass")

    def set_model(self) -> nn.Module:
        """Return the net, whose output includes the second head's, as DistributedDataParallel requires."""
        net = super().set_model()
        net.register_forward_hook(_add_balanced_logits)
        return net

    def train_step(self, x_lb: Tensor, y_lb: Tensor, x_ulb_w: Tensor, x_ulb_s: Tensor) -> tuple[dict, dict]:
        """Return the losses of both heads on `x_lb` with `y_lb`, and on `x_ulb_s` with the labels of `x_ulb_w`."""
        outputs, sizes = self.model(torch.cat([x_lb, x_ulb_w, x_ulb_s])), [len(x_lb), len(x_ulb_w), len(x_ulb_s)]
        confidence, pseudo_labels = outputs["logits"].split(sizes)[1].detach().softmax(1).max(1)
        mask, loss = (confidence >= self.p_cutoff).float(), 0
        for key in ("logits", "balanced_logits"):
            labeled_logits, _, strong_logits = outputs[key].split(sizes)
            loss += self.ce_loss(labeled_logits, y_lb, reduction="mean")
            loss += self.lambda_u * self.consistency_loss(strong_logits, pseudo_labels, "ce", mask=mask)

        mass = torch.zeros_like(self.mass_hook.mass).index_add_(0, y_lb, torch.ones(len(y_lb), device=mask.device))
        mass = self.distributed_context.all_reduce_sum(mass.index_add_(0, pseudo_labels, mask))
        self.mass_hook.mass.lerp_(mass / mass.sum(), 1 - self.settings.balanced_head_momentum)
        return self.process_out_dict(loss=loss), self.process_log_dict(total_loss=loss.item())


def _add_balanced_logits(net: nn.Module, _: object, outputs: object) -> object:
    return outputs | {"balanced_logits": net.balanced_head(outputs["feat"])} if isinstance(outputs, dict) else outputs
