"""Any timm model, as `timm/<name>`, or its first stages, as `timm/<name>@<stages>`."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import cast

import timm
import torch
from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError
from torch import Tensor, nn
from torch.nn.modules.module import _IncompatibleKeys, register_module_module_registration_hook

from ..errors import InputError, build_unknown_name_error
from .classifier import Classifier


class _PooledStages(nn.Module):
    """The global average of the only feature map of a timm `features_only` model."""

    def __init__(self, stages: nn.Module) -> None:
        super().__init__()
        self.stages = stages
        self.spatial_axes = (1, 2) if getattr(stages, "output_fmt", None) == "NHWC" else (2, 3)

    def forward(self, x: Tensor) -> Tensor:
        return cast(Tensor, self.stages(x)[0].mean(self.spatial_axes))


def _check_name(name: str) -> None:
    architecture = name.partition(".")[0]
    if not timm.is_model(architecture):
        candidates = timm.list_models(f"{architecture[:4]}*") or ["resnet18", "vit_small_patch14_dinov2"]
        raise build_unknown_name_error("timm model", architecture, candidates)


def get_normalization(name: str) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Return the input mean and standard deviation of the model `name`. Raise InputError if timm lacks it."""
    name = name.partition("@")[0]
    _check_name(name)
    try:
        config = timm.get_pretrained_cfg(name) or timm.models.PretrainedCfg()
    except RuntimeError as error:
        raise InputError(f"net timm/{name}: {error}") from None
    return config.mean, config.std


def _find_cached_weights(name: str) -> str | None:
    """Return the path of the weights of `name` in the Hugging Face cache, or None if timm must download them.

    A connection or authorization error is raised immediately, because timm would retry for a minute.
    """
    config = timm.get_pretrained_cfg(name)
    if config is None or not config.hf_hub_id or config.hf_hub_filename:
        return None
    file = try_to_load_from_cache(config.hf_hub_id, "model.safetensors")
    if isinstance(file, str):
        return file
    try:
        get_hf_file_metadata(hf_hub_url(config.hf_hub_id, "model.safetensors"))
    except HfHubHTTPError as error:
        if error.response.status_code in (401, 403):  # For any other status, timm retries or uses another file.
            raise
    return None


@cache
def get_first_stage_number(name: str) -> int:
    """Return 0 if the first feature map of the model `name` is its stem's, as in a ResNet, and else 1."""
    _check_name(name)
    try:
        with torch.random.fork_rng(devices=[]):
            return int(timm.create_model(name, features_only=True).feature_info.reduction()[0] > 2)
    except (RuntimeError, AssertionError, AttributeError, IndexError) as error:
        raise InputError(f"timm cannot divide {name} into stages: {error!r}") from None


@contextmanager
def _record_missing_tensors() -> Iterator[dict[str, Tensor]]:
    """Yield the tensors that `load_state_dict` finds no value for, in a model built and loaded within the block.

    timm loads with `strict=False` once it drops the classifier, and does not return the missing keys.
    """
    missing: dict[str, Tensor] = {}
    hooked_modules: set[nn.Module] = set()

    def record_missing(module: nn.Module, result: _IncompatibleKeys) -> None:
        """The keys are relative to the root module, whose hook runs last."""
        tensors = module.state_dict(keep_vars=True) if result.missing_keys else {}
        missing.clear()
        missing.update({name: tensors[name] for name in result.missing_keys if name in tensors})

    def register_hook(module: nn.Module, *_: object) -> None:
        if module not in hooked_modules:
            hooked_modules.add(module)
            handles.enter_context(module.register_load_state_dict_post_hook(record_missing))

    with ExitStack() as handles, register_module_module_registration_hook(register_hook):
        yield missing


def _describe_download_error(error: BaseException) -> str:
    chain = [error]
    while cause := chain[-1].__cause__ or chain[-1].__context__:
        chain.append(cause)
    status = next((item.response.status_code for item in chain if isinstance(item, HfHubHTTPError)), None)
    if isinstance(error, OverflowError):
        return "huggingface.co, because HF_HUB_ETAG_TIMEOUT or HF_HUB_DOWNLOAD_TIMEOUT is too large. Set it to 300"
    if status in (401, 403):
        return "huggingface.co, which denies access. For a gated model, accept its terms there and set HF_TOKEN"
    if status is not None:
        return f"huggingface.co, which responded with HTTP status {status}"
    names = " ".join(base.__name__ for item in chain for base in type(item).__mro__)
    is_offline = any(word in names for word in ("Connect", "Timeout", "Transport"))
    return "huggingface.co, which needs a network connection" if is_offline else "huggingface.co or its local cache"


def build_timm_net(
    name: str, num_classes: int, pretrained: bool, pretrained_path: str | None, img_size: int
) -> Classifier:
    """Return a classifier whose backbone is a timm model.

    Args:
        name: timm's name for the model, optionally followed by `@<stages>`.
        num_classes: The number of logits.
        pretrained: Whether to load weights.
        pretrained_path: A local weights file, which replaces the download.
        img_size: The input size, for a model that requires a fixed one.

    Raises:
        InputError: `name` is invalid, or the weights cannot be loaded or are incomplete.
    """
    get_normalization(name)  # Validates the name.
    name, _, stages = name.partition("@")
    options: dict[str, object] = {"num_classes": 0, "pretrained": pretrained}
    if stages:
        if not stages.isdecimal():
            raise InputError(f"net timm/{name}@{stages}: expected a number of stages after the @")
        if (index := int(stages) - get_first_stage_number(name)) < 0:
            raise InputError(f"net timm/{name}@{stages}: the first stage of this net is @1")
        options |= {"features_only": True, "out_indices": (index,)}
    if getattr(timm.get_pretrained_cfg(name), "fixed_input_size", False):
        options["img_size"] = img_size
    try:
        if pretrained and (file := pretrained_path or _find_cached_weights(name)):
            options["pretrained_cfg_overlay"] = {"file": file, "custom_load": False}
        with _record_missing_tensors() as missing:
            backbone = timm.create_model(name, **options)
        used_ids = set(map(id, backbone.state_dict(keep_vars=True).values()))
        if pretrained_path and (names := [key for key, tensor in missing.items() if id(tensor) in used_ids]):
            raise ValueError(f"the file lacks {len(names)} tensors of the net, such as {names[0]}")
        if stages:
            return Classifier(_PooledStages(backbone), backbone.feature_info.channels()[0], num_classes)
    except Exception as error:  # The hub, the disk and the weights' format each raise different exception types.
        if not pretrained or (stages and isinstance(error, IndexError | AssertionError)):
            raise InputError(f"timm cannot build {name}{stages and ' with stage ' + stages}: {error!r}") from None
        source = pretrained_path or _describe_download_error(error)
        raise InputError(
            f"the weights of timm/{name} did not load from {source} ({str(error)[:200]}). Use the scratch preset, "
            "which downloads nothing, or set local files: pretrain_path for `net`, and frozen_path for `frozen_net`"
        ) from None
    return Classifier(backbone, getattr(backbone, "head_hidden_size", None) or backbone.num_features, num_classes)
