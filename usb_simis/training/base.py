"""The base class that gives any algorithm a managed run's data, nets, optimizer and evaluation."""

import contextlib
import logging
from argparse import Namespace
from collections.abc import Callable

import torch
from semilearn.core import ImbAlgorithmBase
from semilearn.core.hooks import DistSamplerSeedHook, ParamUpdateHook
from semilearn.core.utils import TBLog
from torch import Tensor, nn
from torch.optim.lr_scheduler import LambdaLR

from ..distributed import DistributedContext
from ..errors import InputError
from ..functional.priors import compute_empty_class_mask
from ..functional.schedules import list_remaining_epoch_steps
from ..nets.acceleration import set_weak_view_slice
from ..nets.cluster_heads import ClusterHeads
from ..nets.devices import select_autocast_dtype
from ..nets.predictor import Predictor, PrototypeBlend
from ..runs.directory import RunDirectory
from ..runs.model_file import HeadsMetadata
from ..scoped_patch import patch_temporarily
from ..settings.schema import RunSettings
from ..settings.traits import STRONG_LABELED_DATASET_ALG
from ..settings.yaml_files import SettingsDict
from . import net_setup
from .data.builder import RunData
from .data.labeled_set import count_labels
from .data.loaders import build_evaluation_loader, build_training_loader
from .ema import EMAHook
from .labeled_logits import LabeledLogits
from .metrics_logger import MetricsLogger
from .optimization import build_optimizer, build_scheduler
from .output_cache import OutputCache
from .types import LabeledBatch, Loader, NetBuilder, NetInput, StateDict, UsbDataset


class ManagedAlgorithm(ImbAlgorithmBase):
    """The last base class of a managed run, so that a method's overrides build on it as they do on USB's base class.

    Attributes:
        run_settings: The common settings of the run.
        saved_settings: The content of config.yaml.
        run_data: The datasets and the class names.
        run_directory: Where the run is written.
        distributed_context: The rank, the device and the collective operations.
        metrics_logger: Records metrics.
        labeled_counts: The size of each class in the labeled set, without anything that a method adds to it.
        completed_steps: The number of finished steps. USB's `it` lags behind it within `after_train_step`.
    """

    run_settings: RunSettings
    saved_settings: SettingsDict
    run_data: RunData
    run_directory: RunDirectory
    distributed_context: DistributedContext
    metrics_logger: MetricsLogger
    logger: logging.Logger

    def __init__(
        self,
        args: Namespace,
        net_builder: NetBuilder,
        tb_log: TBLog | None = None,
        logger: logging.Logger | None = None,
    ) -> None:
        settings, frozen = self.run_settings, self.run_data.frozen
        self.epoch = self.completed_steps = 0
        self.custom_loaders: dict[str, Loader] = {}
        self.output_cache = OutputCache()
        self.prototype_blend: PrototypeBlend | None = None
        self.stage_inputs: Callable[[dict[str, Tensor]], dict[str, Tensor]] | None = None
        self.labeled_counts = count_labels(self.run_data.datasets["train_lb"], settings.num_classes)
        self.frozen_logits = frozen.compute_logits() if frozen and settings.frozen_net else None

        def build_net(**arguments: object) -> nn.Module:
            is_head_only = frozen and settings.freeze_backbone
            net = (
                frozen.build_head()
                if frozen and is_head_only
                else net_setup.build_net(net_builder, settings, arguments)
            )
            net_setup.mark_base_net(net)
            self.extend_net(net)
            return net

        super().__init__(args, build_net, tb_log, logger)
        if settings.fast:
            # The net casts its own inputs, and only float16 needs its loss scaled.
            self.amp_cm = contextlib.nullcontext
            self.use_amp = settings.amp and select_autocast_dtype(self.get_device()) == torch.float16

    # A method may override these.

    def extend_net(self, net: nn.Module) -> None:
        """Add layers to `net`. It is called for the training net and for the EMA net, before the optimizer is built."""

    def get_prediction_head(self, net: nn.Module) -> nn.Module | None:
        """Return the layer of `net` that predicts from its features, or None to predict with the net's own logits."""
        return None

    def get_logit_offset(self) -> Tensor:
        """Return the (K,) values that are added to the logits in evaluation and in the saved model."""
        return torch.zeros(self.num_classes)

    def before_evaluation(self) -> None:
        """Update whatever the method predicts with. Every rank calls this before an evaluation and its checkpoint."""

    def before_saving(self) -> None:
        """Do the same on rank 0 alone, for the weights that become the model file."""

    def load_for_prediction(self, checkpoint: StateDict) -> None:
        """Restore what the method predicts with from `checkpoint`, the best one on the validation set."""
        net_setup.unwrap_model(self.ema_model).load_state_dict(self.check_prefix_state_dict(checkpoint["ema_model"]))

    def on_labeled_set_changed(self, unchanged_count: int) -> None:
        """Update any state that depends on the labeled set, whose first `unchanged_count` items are as before."""

    def list_step_state(self) -> list[Tensor]:
        """Return the tensors outside the net that `train_step` updates in place, for the check of a CUDA graph."""
        return []

    def get_heads_metadata(self) -> HeadsMetadata | None:
        """Return the description of the net's overclustering heads, or None if it has none."""
        return None

    # A method may call these.

    def get_net(self, model: nn.Module) -> nn.Module:
        """Return the net that `extend_net` was given, from within any wrappers that `model` has around it."""
        return net_setup.find_base_net(model)

    def get_device(self) -> torch.device:
        """Return the device that this process trains on."""
        return self.distributed_context.device

    def get_cluster_heads(self) -> ClusterHeads | None:
        """Return the overclustering heads of the EMA net, or None if it has none."""
        heads = getattr(self.get_net(self.ema_model), "foc", None)
        return heads if isinstance(heads, ClusterHeads) else None

    def get_global_step(self) -> int:
        """Return `completed_steps` over the whole run. CReST counts each generation's steps from 0."""
        return getattr(self, "gen", 0) * self.num_train_iter + self.completed_steps

    def get_empty_class_mask(self) -> Tensor:
        """Return the (K,) offset that keeps a class with no label from being predicted."""
        return compute_empty_class_mask(torch.tensor(self.labeled_counts))

    def list_remaining_steps(self) -> range:
        """Return the current step and the later ones of its epoch."""
        return list_remaining_epoch_steps(self.it, self.num_train_iter, self.epochs)

    def build_predictor(self, model: nn.Module) -> Predictor:
        """Return what predicts for `model`, which is the training model or the EMA model."""
        net, offset = self.get_net(model), (self.get_logit_offset().cpu() + self.get_empty_class_mask())
        head, frozen_weight = self.get_prediction_head(net), self.run_settings.frozen_weight
        return Predictor(net, head, self.prototype_blend, offset.to(self.get_device()), frozen_weight)

    def enable_output_cache(self) -> None:
        """Keep the EMA net's outputs from now on. A head on cached features is too cheap to need that."""
        split = self.run_data.split
        if split and self.run_settings.fast and not (self.run_settings.freeze_backbone or self.output_cache.is_enabled):
            self.output_cache = OutputCache(len(split.labels))

    def get_frozen_logits(self, store_indices: Tensor | None) -> Tensor | None:
        """Return the logits of any `frozen_net` for the images at `store_indices`, which a batch has as `row`."""
        if self.frozen_logits is None:
            return None
        if store_indices is None:
            raise InputError("frozen_net can score only the datasets that get_dataset returns")
        return self.frozen_logits[store_indices].to(self.get_device())

    # USB calls these.

    def set_dataset(self) -> StateDict:
        """Return USB's `dataset_dict`."""
        datasets = self.run_data.datasets
        self.args.lb_dest_len, self.args.ulb_dest_len = len(datasets["train_lb"]), len(datasets["train_ulb"] or ())
        has_strong_view = getattr(datasets["train_lb"], "strong_transform", None) is not None
        if self.run_settings.traits.uses_strong_labeled_view and has_strong_view:
            datasets["train_lb"].alg = STRONG_LABELED_DATASET_ALG
        return dict(datasets)

    def set_data_loader(self) -> StateDict:
        """Return USB's `loader_dict`."""
        datasets: dict[str, UsbDataset | None] = self.dataset_dict
        context, loaders = self.distributed_context, dict[str, Loader]()
        for name in ("eval", "test"):
            if (dataset := datasets[name]) is not None:
                loaders[name] = build_evaluation_loader(dataset, self.args, context)
        for name in ("train_lb", "train_ulb"):
            if (dataset := datasets[name]) is not None and name not in self.custom_loaders:
                loaders[name] = build_training_loader(
                    dataset, name == "train_ulb", self.args, context, self.list_remaining_steps
                )
        return loaders | self.custom_loaders

    def set_optimizer(self) -> tuple[torch.optim.Optimizer, LambdaLR]:
        """Return the optimizer and its schedule."""
        optimizer = build_optimizer(self.model, self.run_settings)
        return optimizer, build_scheduler(optimizer, self.run_settings)

    def set_hooks(self) -> None:
        """Register the hooks of the step. USB's timer is left out, because it synchronizes a GPU twice per step."""
        self.register_hook(ParamUpdateHook(), None, "HIGHEST")
        self.register_hook(EMAHook(self.run_settings.ema_warmup), None, "HIGH")
        self.register_hook(DistSamplerSeedHook(), None, "NORMAL")

    def process_batch(self, input_args: list[str] | None = None, **batch: NetInput | None) -> StateDict:
        """Return the entries of `batch` that are in `input_args`, or that `train_step` takes, on the device."""
        inputs = super().process_batch(input_args, **batch)
        if self.run_settings.detach_weak and self.use_cat and "x_ulb_w" in inputs:
            start = len(inputs["y_lb"])
            set_weak_view_slice(net_setup.unwrap_model(self.model), slice(start, start + len(inputs["x_ulb_w"])))
        return self.stage_inputs(inputs) if self.stage_inputs else inputs

    def get_logits(self, data: LabeledBatch, out_key: str) -> Tensor:
        """Return the output `out_key` of `self.model` for the batch `data`. In `evaluate`, that is the EMA model."""
        logits: Tensor = self.model(net_setup.move_inputs(data["x_lb"], self.get_device()))[out_key]
        return logits

    def evaluate(self, eval_dest: str = "eval", out_key: str = "logits", return_logits: bool = False) -> StateDict:
        """Return USB's metrics and the tail accuracy of the output `out_key` on the loader `eval_dest`.

        With `return_logits`, the result also has the logits and the labels, of unlabeled items too.
        """
        model, logits, labels = net_setup.unwrap_model(self.ema_model), [], []
        predictor = self.build_predictor(model)
        compute_outputs = self.output_cache.bind(predictor.net, self.get_device())
        has_default_logits = getattr(self.get_logits, "__func__", None) is ManagedAlgorithm.get_logits
        # `get_logits` would then only run the net, whose outputs may be cached.
        can_use_cache = self.output_cache.is_enabled and has_default_logits and model is predictor.net
        with patch_temporarily(self, model=model), net_setup.evaluation_mode(model):
            for batch in self.loader_dict[eval_dest]:
                if predictor.head is None and predictor.blend is None and not (can_use_cache and out_key == "logits"):
                    outputs = {"logits": self.get_logits(batch, out_key).float()}
                else:  # A method's wrapper may return other features than the net's, which these take.
                    outputs = compute_outputs(batch)
                logits.append(predictor.compute_logits(outputs, self.get_frozen_logits(batch.get("row"))))
                labels.append(torch.as_tensor(batch["y_lb"]).long())
        result = LabeledLogits(torch.cat(logits).cpu().numpy(), torch.cat(labels).cpu().numpy())
        values = result.compute_usb_metrics(self.labeled_counts) | (result._asdict() if return_logits else {})
        return {f"{eval_dest}/{key}": value for key, value in values.items()}
