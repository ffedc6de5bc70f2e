"""Patches for bugs that make USB crash or do nothing. They change the numbers of no run that works without them.

PyPI's USB and GitHub's both call themselves 0.3.2, so each patch detects its bug, not a version.
"""

import math
from argparse import Namespace
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torchaudio
from semilearn import Trainer
from semilearn.core import AlgorithmBase, algorithmbase
from semilearn.core.utils import IMB_ALGORITHMS, build, misc
from semilearn.lighting import config
from semilearn.nets.resnet.resnet import ResNet50
from semilearn.nets.vit.vit import VisionTransformer

from ...settings.yaml_files import read_yaml
from ...training.data.loaders import use_forked_workers
from ..patching import APPLIED_PATCHES, patch_attribute, wrap_function
from . import cpu_fallback, sox_effects


def apply_patches() -> None:
    """Apply each fix that the installed USB and its dependencies need."""
    APPLIED_PATCHES["timm.models.layers.helpers"] = "GitHub's USB imports this module, which timm has moved"
    APPLIED_PATCHES["aim"] = "USB imports it, and it has no working build for this Python"
    patch_attribute(
        misc, "over_write_args_from_file", _load_yaml, "ruamel.yaml has removed the unsafe loader that it calls"
    )
    if not hasattr(np, "math"):
        patch_attribute(np, "math", math, "CReST uses this name, which NumPy has removed")
    if not hasattr(torchaudio, "sox_effects"):
        patch_attribute(
            torchaudio,
            "sox_effects",
            sox_effects,
            "the strong audio view needs SoX; the replacement approximates its effects",
        )
    patch_attribute(
        ResNet50, "fc", property(lambda net: net.classifier), "its only_fc path reads a layer that it lacks"
    )
    patch_attribute(VisionTransformer, "classifier", property(lambda net: net.head), "CoSSL reads this name")
    if not torch.cuda.is_available():
        cpu_fallback.apply_patches()
    _fill_missing_keys()
    _patch_worker_start()
    _save_daso_state()
    if hasattr(algorithmbase, "top_k_accuracy_score"):
        patch_attribute(
            algorithmbase,
            "top_k_accuracy_score",
            _compute_top_k_accuracy,
            "it raises with 2 classes, or with one absent",
        )
    if "call_hook" not in Trainer.fit.__code__.co_names:
        patch_attribute(Trainer, "fit", _fit_with_hooks, "it calls no hook, so it trains nothing")


def _load_yaml(args: Namespace, yml: str) -> None:
    if yml:
        vars(args).update(read_yaml(Path(yml)))


def _fill_missing_keys() -> None:
    @wrap_function(config, "get_config", "it can leave out amp and distributed, which every algorithm reads")
    def _(original: Callable[..., Namespace], config: dict[str, Any]) -> Namespace:
        args = original(config)
        vars(args).setdefault("amp", getattr(args, "use_amp", False))
        vars(args).setdefault("distributed", False)
        return args

    @wrap_function(AlgorithmBase, "__init__", "GitHub's CoMatch and SimMatch read use_epass, which nothing declares")
    def _(
        original: Callable[..., None], algorithm: AlgorithmBase, args: Namespace, *other_args: Any, **kwargs: Any
    ) -> None:
        vars(args).setdefault("use_epass", False)
        original(algorithm, args, *other_args, **kwargs)


def _patch_worker_start() -> None:
    @wrap_function(build, "get_data_loader", "Python no longer forks its workers, so USB's unguarded scripts crash")
    def _(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return use_forked_workers(original(*args, **kwargs))


def _save_daso_state() -> None:
    daso = IMB_ALGORITHMS["daso"]

    @wrap_function(daso, "get_save_dict", "it leaves out the feature queue and the last similarities")
    def _(original: Callable[..., dict[str, Any]], algorithm: Any) -> dict[str, Any]:
        return original(algorithm) | {
            "queue_bank": dict(algorithm.queue.bank),
            "probs_sim": getattr(algorithm, "probs_sim", None),
        }

    @wrap_function(daso, "load_model", "a resume after the pretraining phase crashes")
    def _(original: Callable[..., dict[str, Any]], algorithm: Any, load_path: str) -> dict[str, Any]:
        checkpoint = original(algorithm, load_path)
        algorithm.queue.bank.update(checkpoint.get("queue_bank", {}))
        if checkpoint.get("probs_sim") is not None:
            algorithm.probs_sim = checkpoint["probs_sim"].cuda(algorithm.gpu)
        return checkpoint


def _compute_top_k_accuracy(labels: Any, scores: Any, k: int) -> float:
    top_k = np.argsort(scores, axis=1, kind="stable")[:, -k:]
    return float((top_k == np.asarray(labels)[:, None]).any(1).mean())


def _fit_with_hooks(trainer: Trainer, train_lb_loader: Any, train_ulb_loader: Any, eval_loader: Any) -> None:
    algorithm = trainer.algorithm
    algorithm.loader_dict = {"train_lb": train_lb_loader, "train_ulb": train_ulb_loader, "eval": eval_loader}
    algorithm.it = algorithm.start_epoch = 0
    algorithm.train()
