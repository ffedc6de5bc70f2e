"""SimPro: FixMatch that estimates the class prior of the unlabeled set as it trains."""

import torch
from pydantic import NonNegativeFloat, PositiveFloat
from semilearn.core.utils import IMB_ALGORITHMS
from torch import Tensor

from usb_simis.errors import InputError
from usb_simis.extension import AlgorithmTraits, Method, MethodSettings, StatefulHook
from usb_simis.functional.priors import compute_log_prior
from usb_simis.settings.schema import Fraction
from usb_simis.training import checkpoint_keys
from usb_simis.training.types import NetInput, StateDict, StepOutput

# Its authors' tau and threshold, for 10 classes and for 100.
_FEW_CLASSES, _DEFAULTS_FOR_FEW, _DEFAULTS_FOR_MANY = 30, (2.0, 0.95), (1.0, 0.2)


class SimProSettings(MethodSettings):
    """The settings of `simpro`, which docs/methods.md describes."""

    simpro_tau: NonNegativeFloat | None = None
    simpro_p_cutoff: Fraction | None = None
    simpro_memory: PositiveFloat = 0.1


class ClassPriorHook(StatefulHook["SimPro"]):
    """Keeps `masses`, the running mean of each class's mass in a batch: among the unlabeled items, and among all."""

    def __init__(self) -> None:
        self.masses = torch.zeros(0)

    def state_dict(self, algorithm: SimPro) -> StateDict:
        """Return the running means of `algorithm`."""
        return {"masses": self.masses}

    def load_state_dict(self, algorithm: SimPro, state: StateDict) -> None:
        """Restore the running means of `algorithm` from `state`."""
        self.masses = state["masses"]

    def before_run(self, algorithm: SimPro) -> None:
        """Start from a uniform unlabeled prior, unless `algorithm` resumes."""
        settings, device = algorithm.run_settings, algorithm.get_device()
        labeled_mass = settings.batch_size * compute_log_prior(algorithm.labeled_counts).exp()
        if algorithm.it == 0:
            uniform_mass = torch.full_like(labeled_mass, settings.batch_size * settings.uratio / len(labeled_mass))
            self.masses = torch.stack([uniform_mass, labeled_mass])
        self.masses, self.labeled_mass = self.masses.to(device), labeled_mass.to(device)

    def compute_log_priors(self) -> Tensor:
        """Return the (2, K) log priors of the unlabeled items and of all items."""
        return (self.masses / self.masses.sum(1, keepdim=True)).clamp(min=1e-12).log()

    def update_masses(self, algorithm: SimPro, accepted_mass: Tensor) -> None:
        """Add a step of `algorithm`, whose accepted pseudo-labels have the (K,) `accepted_mass` on this rank."""
        context = algorithm.distributed_context
        accepted_mass = context.all_reduce_sum(accepted_mass) / context.world_size
        weight = 1 / (1 + algorithm.settings.simpro_memory * algorithm.num_train_iter)
        self.masses.lerp_(torch.stack([accepted_mass, accepted_mass + self.labeled_mass]), weight)


@IMB_ALGORITHMS.register("simpro")
class SimPro(Method[SimProSettings]):
    """Replaces FixMatch's step by one whose pseudo-labels and losses are adjusted by the estimated priors."""

    traits = AlgorithmTraits(
        uses_strong_labeled_view=True,
        corrects_class_prior=True,
        supports_detached_weak_view=True,
        supports_cuda_graphs=True,
    )

    def set_hooks(self) -> None:
        """Check the base algorithm, and register the running priors."""
        run_settings, settings = self.run_settings, self.settings
        if not run_settings.traits.has_fixmatch_step or run_settings.traits.has_cluster_heads:
            raise InputError(f"simpro replaces FixMatch's step, so it cannot run over {run_settings.algorithm}")
        super().set_hooks()
        self.prior_hook = ClassPriorHook()
        self.register_hook(self.prior_hook, checkpoint_keys.SIMPRO_PRIORS)
        tau, cutoff = _DEFAULTS_FOR_FEW if self.num_classes <= _FEW_CLASSES else _DEFAULTS_FOR_MANY
        self.tau = tau if settings.simpro_tau is None else settings.simpro_tau
        self.cutoff = cutoff if settings.simpro_p_cutoff is None else settings.simpro_p_cutoff

    def list_step_state(self) -> list[Tensor]:
        """Return the running priors."""
        return [self.prior_hook.masses]

    def process_batch(self, input_args: list[str] | None = None, **batch: NetInput | None) -> StateDict:
        """Append the strong labeled view of `batch` to its weak one, and select `input_args` as USB does."""
        match batch:
            case {"x_lb": Tensor() as weak, "x_lb_s": Tensor() as strong, "y_lb": Tensor() as labels}:
                batch |= {"x_lb": torch.cat([weak, strong]), "y_lb": labels.repeat(2)}
        return super().process_batch(input_args, **batch)

    def train_step(self, x_lb: Tensor, y_lb: Tensor, x_ulb_w: Tensor, x_ulb_s: Tensor) -> StepOutput:
        """Return the loss on `x_lb` with `y_lb`, and on the strong views `x_ulb_s` of `x_ulb_w`."""
        with self.amp_cm():
            if self.use_cat:
                logits = self.model(torch.cat([x_lb, x_ulb_w, x_ulb_s]))["logits"]
                labeled, weak, strong = logits.split([len(x_lb), len(x_ulb_w), len(x_ulb_s)])
            else:
                labeled, strong = self.model(x_lb)["logits"], self.model(x_ulb_s)["logits"]
                with torch.no_grad():
                    weak = self.model(x_ulb_w)["logits"]
        unlabeled_prior, adjustment = self.tau * self.prior_hook.compute_log_priors()
        targets = (weak.detach().float() + unlabeled_prior).softmax(1)
        mask = (targets.amax(1) >= self.cutoff).float()
        sup_loss = self.ce_loss(labeled + adjustment, y_lb, reduction="mean")
        unsup_loss = self.consistency_loss(strong + adjustment, targets, "ce", mask=mask)
        self.prior_hook.update_masses(self, mask @ targets)
        log_dict = self.process_log_dict(
            sup_loss=sup_loss.item(), unsup_loss=unsup_loss.item(), util_ratio=mask.mean().item()
        )
        return self.process_out_dict(loss=sup_loss + self.lambda_u * unsup_loss), log_dict
