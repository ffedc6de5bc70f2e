"""Sends a managed run from USB's functions to this package's. Every other call passes through."""

import inspect
from argparse import Namespace
from collections.abc import Callable
from typing import Any

import semilearn
import torch
from semilearn import Trainer, algorithms, imb_algorithms
from semilearn.core import AlgorithmBase
from semilearn.core.utils import build, misc
from semilearn.lighting import config
from torch import nn

from ..nets.devices import redirect_cuda_calls
from ..registry import USB_NETS
from ..scoped_patch import patch_temporarily
from ..settings.yaml_files import merge_settings
from ..training.builder import build_algorithm
from ..training.data.builder import load_data
from ..training.lifecycle import RunLifecycle
from ..training.merging import combine_settings, is_managed
from ..training.method import StatefulHook
from ..training.net_setup import get_plugin_net_builder, move_to_device
from ..training.resolution import resolve_namespace, resolve_settings
from . import train_script, trainer
from .patching import wrap_function


def apply_patches() -> None:
    """Wrap USB's entry points."""
    nets = vars(semilearn.nets).items()
    USB_NETS.update({name: value for name, value in nets if inspect.isfunction(value) and not name.startswith("_")})
    _dispatch_settings()
    _dispatch_builders()
    _dispatch_trainer()
    _save_hook_states()


def _dispatch_settings() -> None:
    @wrap_function(
        misc, "over_write_args_from_file", "a managed run's settings are checked, and flags override the file"
    )
    def _(original: Callable[..., None], args: Namespace, yml: str) -> None:
        if not train_script.configure_managed_run(args, yml):
            original(args, yml)

    @wrap_function(config, "get_config", "a managed run's settings are checked")
    def _(original: Callable[..., Namespace], config: dict[str, Any]) -> Namespace:
        if not is_managed(merge_settings([config])):
            return original(config)
        return Namespace(**resolve_settings(combine_settings([config])).values)


def _dispatch_builders() -> None:
    def get_algorithm(original: Callable[..., Any], args: Namespace, net_builder: Any, tb_log: Any, logger: Any) -> Any:
        if not is_managed(vars(args)):
            return original(args, net_builder, tb_log, logger)
        return build_algorithm(resolve_namespace(args), net_builder, tb_log, logger, args)

    wrap_function(algorithms, "get_algorithm", "builds managed runs, whose imb_algorithm it would drop")(get_algorithm)
    wrap_function(imb_algorithms, "get_imb_algorithm", "builds managed runs")(get_algorithm)

    @wrap_function(build, "get_net_builder", "knows small_cnn, timm/<name> and registered nets")
    def _(original: Callable[..., Any], net_name: str, from_name: bool) -> Any:
        is_usb_net = from_name or hasattr(semilearn.nets, net_name)
        return original(net_name, from_name) if is_usb_net else get_plugin_net_builder(net_name)

    @wrap_function(
        build, "get_dataset", "knows registered datasets, and gives a managed run the same split at every call"
    )
    def _(
        original: Callable[..., Any],
        args: Namespace,
        algorithm: str,
        dataset: str,
        num_labels: int,
        num_classes: int,
        data_dir: str = "./data",
        include_lb_to_ulb: bool = True,
    ) -> Any:
        values = vars(args) | {"algorithm": algorithm, "dataset": dataset, "num_labels": num_labels}
        values |= {"num_classes": num_classes, "data_dir": data_dir, "include_lb_to_ulb": include_lb_to_ulb}
        if not is_managed(values):
            return original(args, algorithm, dataset, num_labels, num_classes, data_dir, include_lb_to_ulb)
        run_config = resolve_namespace(Namespace(**values))
        data = load_data(run_config.settings, run_config.source_reader)
        return data and data.datasets

    @wrap_function(
        misc, "send_model_cuda", "a managed run's nets are already on their device, and are wrapped only for DDP"
    )
    def _(original: Callable[..., nn.Module], args: Namespace, model: nn.Module, clip_batch: bool = True) -> nn.Module:
        if not is_managed(vars(args)):
            return original(args, model, clip_batch)
        if not hasattr(model, "module"):  # A script has replaced the algorithm's model.
            move_to_device(model, resolve_namespace(args).settings)
        return original(args, model, clip_batch=False) if args.distributed and args.world_size > 1 else model


def _dispatch_trainer() -> None:
    def dispatch_method(name: str, replacement: Callable[..., Any], reason: str) -> None:
        @wrap_function(Trainer, name, reason)
        def _(original: Callable[..., Any], self: Trainer, *args: Any, **kwargs: Any) -> Any:
            if isinstance(self.algorithm, RunLifecycle):
                return replacement(self.algorithm, *args, **kwargs)
            return original(self, *args, **kwargs)

    @wrap_function(Trainer, "__init__", "leaves a managed run's net on its device")
    def _(
        original: Callable[..., None], self: Trainer, config: Namespace, algorithm: Any, *args: Any, **kwargs: Any
    ) -> None:
        if not isinstance(algorithm, RunLifecycle) or algorithm.get_device().type == "cuda":
            return original(self, config, algorithm, *args, **kwargs)
        with redirect_cuda_calls(algorithm.get_device()), patch_temporarily(torch.cuda, set_device=lambda _: None):
            return original(self, config, algorithm, *args, **kwargs)

    dispatch_method("fit", trainer.fit_on_loaders, "passes a managed run's loaders to the algorithm's own loop")
    dispatch_method("predict", trainer.predict_loader, "uses a managed run's own head")


def _save_hook_states() -> None:
    def find_stateful_hooks(algorithm: AlgorithmBase) -> dict[str, StatefulHook[Any]]:
        return {name: hook for name, hook in algorithm.hooks_dict.items() if isinstance(hook, StatefulHook)}

    @wrap_function(AlgorithmBase, "get_save_dict", "saves the state of each StatefulHook, on any algorithm")
    def _(original: Callable[..., dict[str, Any]], algorithm: AlgorithmBase) -> dict[str, Any]:
        hooks = find_stateful_hooks(algorithm)
        return original(algorithm) | {name: hook.state_dict(algorithm) for name, hook in hooks.items()}

    @wrap_function(AlgorithmBase, "load_model", "restores the state of each StatefulHook")
    def _(original: Callable[..., dict[str, Any]], algorithm: AlgorithmBase, load_path: str) -> dict[str, Any]:
        checkpoint = original(algorithm, load_path)
        for name, hook in find_stateful_hooks(algorithm).items():
            if name in checkpoint:
                hook.load_state_dict(algorithm, checkpoint[name])
            else:  # USB alone wrote it. Resuming a managed run's own checkpoint raises before this point.
                algorithm.print_fn(
                    f"{load_path} has no state for the hook '{name}', which starts from its initial state"
                )
        return checkpoint
