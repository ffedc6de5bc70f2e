"""Builds a managed run's nets with their pretrained weights, and moves them to the device."""

from argparse import Namespace
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from semilearn.nets import utils
from semilearn.nets.vit.vit import VisionTransformer
from timm.layers import Attention
from torch import nn
from torch.hub import load_state_dict_from_url
from torch.serialization import safe_globals

from ..data.cache_directory import get_cache_directory
from ..errors import InputError
from ..nets import factory
from ..nets.acceleration import accelerate_net
from ..nets.devices import select_autocast_dtype, select_device
from ..registry import USB_NETS
from ..scoped_patch import patch_temporarily
from ..settings.schema import Settings
from .types import NetBuilder, NetInput

TEXT_AND_AUDIO_NETS = ("bert", "wave2vec", "hubert")  # Their builders load their own weights.
# The time constant of batch norm's running statistics is at most this fraction of the run.
_BATCH_NORM_TIME_FRACTION = 1 / 20
_BASE_KEYS_ATTRIBUTE = "usb_simis_state_keys"


def get_plugin_net_builder(name: str) -> NetBuilder:
    """Return a builder with USB's arguments for the net `name`, which is timm's or a registered one."""
    factory.find_builder(name)
    return partial(factory.build_net, name)


def build_net(builder: NetBuilder, settings: Settings, arguments: Mapping[str, object]) -> nn.Module:
    """Call `builder` with USB's `arguments`. Raise InputError if the pretrained weights of `settings` do not load."""
    if isinstance(builder, partial) and builder.func is factory.build_net:
        net: nn.Module = builder(**arguments, img_size=settings.img_size)
    elif builder is not USB_NETS.get(settings.net):
        net = builder(**arguments)
    else:
        try:
            net = builder(num_classes=arguments["num_classes"])
        except OSError as error:
            raise InputError(f"the weights of net '{settings.net}' did not load: {error}") from None
        if arguments.get("pretrained") and not settings.net.startswith(TEXT_AND_AUDIO_NETS):
            _load_pretrained_weights(net, settings)
        if settings.fast and isinstance(net, VisionTransformer):
            _fuse_attention(net)
    min_momentum = min(0.1, 1 / _BATCH_NORM_TIME_FRACTION / settings.num_train_iter)
    for layer in net.modules():
        if isinstance(layer, nn.BatchNorm2d) and layer.momentum is not None:
            layer.momentum = max(layer.momentum, min_momentum)
    return net


def _fuse_attention(net: VisionTransformer) -> None:
    """timm's layer takes the weights of USB's, and never stores the attention matrix."""
    for block in net.blocks:
        with torch.device("meta"):
            fused = Attention(net.embed_dim, block.attn.num_heads)
        fused.qkv, fused.proj = block.attn.qkv, block.attn.proj
        block.attn = fused


def _load_pretrained_weights(net: nn.Module, settings: Settings) -> None:
    source = settings.pretrain_path
    if not source:
        raise InputError(f"use_pretrain is set, and net '{settings.net}' needs pretrain_path, a file or a URL")
    if "://" not in source and not Path(source).is_file():
        raise InputError(f"pretrain_path: there is no file at {source}")
    # The head is always new, and a vector may correctly load as the zeros or ones that it is initialized with.
    matrices = {name: weight for name, weight in net.named_parameters() if weight.ndim > 1 and name.endswith("weight")}
    initial = {name: weight.clone() for name, weight in matrices.items() if not name.startswith(("head", "classifier"))}
    # By default, torch runs any code in the weights that a URL names.
    load_safely = partial(load_state_dict_from_url, model_dir=str(get_cache_directory() / "weights"), weights_only=True)
    try:
        with patch_temporarily(utils, load_state_dict_from_url=load_safely), safe_globals([Namespace]):
            utils.load_checkpoint(net, source)
    except Exception as error:  # The network, the disk and the file format each raise their own types.
        raise InputError(f"pretrain_path: the weights at {source} did not load ({error!r})") from None
    if missing := [name for name, weight in initial.items() if torch.equal(weight, matrices[name])]:
        raise InputError(
            f"pretrain_path: {source} lacks {len(missing)} layers of '{settings.net}', such as {missing[0]}"
        )


def mark_base_net(net: nn.Module) -> None:
    """Record that `net` is as its builder made it. The mark survives `copy.deepcopy`."""
    vars(net)[_BASE_KEYS_ATTRIBUTE] = frozenset(net.state_dict())


def get_base_state_keys(net: nn.Module) -> frozenset[str]:
    """Return the keys that the state dict of `net` had when it was marked, or none if it was not."""
    return frozenset(vars(net).get(_BASE_KEYS_ATTRIBUTE, ()))


def find_base_net(model: nn.Module) -> nn.Module:
    """Return the marked net within `model`, or `model` itself if there is none."""
    return next((module for module in model.modules() if _BASE_KEYS_ATTRIBUTE in vars(module)), model)


def move_to_device(model: nn.Module, settings: Settings) -> None:
    """Move `model` to the device of `settings` and accelerate it, unless that has been done."""
    if vars(model).get("module") is model:
        return
    device = select_device(settings.device, settings.gpu)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    model.to(device)
    if settings.fast:
        accelerate_net(model, select_training_dtype(settings), _select_compile_mode(settings, device))
    # USB's methods expect a DataParallel, and read the net as its `module`. Plain assignment would make it a child.
    vars(model)["module"] = model


def unwrap_model(model: nn.Module) -> nn.Module:
    """Return `model` without any DistributedDataParallel around it."""
    return getattr(model, "module", model)


def select_training_dtype(settings: Settings) -> torch.dtype | None:
    """Return the dtype in which the net trains under `settings`, or None for float32."""
    device = select_device(settings.device, settings.gpu)
    return select_autocast_dtype(device) if settings.amp and not settings.freeze_backbone else None


def _select_compile_mode(settings: Settings, device: torch.device) -> str | None:
    if not settings.compile:
        return None
    # reduce-overhead captures CUDA graphs, which need the weights and buffers to stay at their addresses.
    can_capture = settings.detach_weak and settings.traits.keeps_weights_in_place and not settings.cuda_graph
    return "reduce-overhead" if can_capture and device.type == "cuda" and settings.world_size == 1 else "default"


def move_inputs(inputs: NetInput, device: torch.device) -> NetInput:
    """Return `inputs` on `device`."""
    if isinstance(inputs, dict):
        return {key: tensor.to(device, non_blocking=True) for key, tensor in inputs.items()}
    return inputs.to(device, non_blocking=True)


@contextmanager
def evaluation_mode(model: nn.Module) -> Iterator[None]:
    """Run the block without gradients and with `model` in evaluation mode, and leave `model` in training mode."""
    model.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        model.train()
