"""Reduces a trained algorithm to a model file, which loads without the algorithm's code."""

from contextlib import suppress
from functools import partial

import torch
from torch import Tensor, nn

from ..nets.predictor import Predictor
from ..runs.directory import MODEL
from ..runs.model_file import DIGESTS_PREFIX, FrozenMetadata, ModelMetadata, encode_digests, write_model
from ..scoped_patch import patch_temporarily
from ..settings.traits import get_method_name
from .base import ManagedAlgorithm
from .evaluation import compute_logits, load_first_batch
from .net_setup import evaluation_mode, get_base_state_keys, move_inputs
from .types import LabeledBatch

# In float32, scaling by a power of two is exact, and a bias vanishes beside a weight at this scale.
_PROBE_SCALE = 2.0**60
_TOLERANCE = 1e-2


def write_model_file(algorithm: ManagedAlgorithm, step: int, temperature: float) -> None:
    """Save the EMA model of `algorithm`, which is from `step` and is calibrated by `temperature`."""
    weights = _reduce_to_weights(algorithm)
    if weights is None:
        algorithm.logger.warning(
            "No %s is written: this method's prediction is not a linear function of the net's features, "
            "so only its checkpoint contains the model",
            MODEL,
        )
        return
    settings, data, split = algorithm.run_settings, algorithm.run_data, algorithm.run_data.split
    metadata = ModelMetadata(
        net=settings.net,
        method=get_method_name(algorithm.saved_settings),
        step=step,
        classes=data.classes,
        labeled_counts=algorithm.labeled_counts,
        preprocessing=data.preprocessing,
        heads=algorithm.get_heads_metadata(),
        renamed=split.renamed if split else {},
        temperature=temperature,
    )
    if split:
        for name in ("labeled", "unlabeled", "val"):
            # A large JPEG's content digest depends on the other images, and its file's digest does not.
            indices = split.indices_by_split[name]
            digests = (digests[index] for digests in (split.content_digests, split.digests) for index in indices)
            weights[f"{DIGESTS_PREFIX}{name}"] = encode_digests(digests)
    if frozen := data.frozen:
        backbone, weight = frozen.backbone, settings.frozen_weight if settings.frozen_net else None
        cache_name, version = frozen.embedder.cache_name, settings.feature_version
        metadata.frozen = FrozenMetadata(
            net=backbone.name, size=backbone.size, weight=weight, cache=cache_name, feature_version=version
        )
        weights |= {f"frozen.{name}": tensor for name, tensor in frozen.state_dict().items()}
    write_model(algorithm.run_directory / MODEL, weights, metadata)


def _reduce_to_weights(algorithm: ManagedAlgorithm) -> dict[str, Tensor] | None:
    """Return the state dict of a `Predictor` that gives the logits of `algorithm`, or None if there is none."""
    batch, predictor = load_first_batch(algorithm), algorithm.build_predictor(algorithm.ema_model)
    expected = torch.from_numpy(compute_logits(algorithm, [batch]).logits)
    with evaluation_mode(predictor.net):
        outputs = predictor.net(move_inputs(batch["x_lb"], algorithm.get_device()))
    frozen_logits, predictor.head = algorithm.get_frozen_logits(batch.get("row")), None
    if not torch.equal(predictor.compute_logits(outputs, frozen_logits).cpu(), expected):
        with suppress(RuntimeError, KeyError, TypeError, ValueError):  # The comparison below then fails.
            predictor.head = _recover_linear_head(algorithm, batch, outputs["feat"])
    actual, base_keys = predictor.compute_logits(outputs, frozen_logits).cpu(), get_base_state_keys(predictor.net)
    if not (base_keys and torch.allclose(actual, expected, _TOLERANCE, _TOLERANCE)):
        return None
    # Of what a method has added to the net, loading builds only the overclustering heads again.
    added_keys = {
        f"net.{key}" for key in predictor.net.state_dict() if key not in base_keys and not key.startswith("foc.")
    }
    weights = {key: tensor for key, tensor in predictor.state_dict().items() if key not in added_keys}
    return weights if all(f"net.{key}" in weights for key in base_keys) else None


def _recover_linear_head(algorithm: ManagedAlgorithm, batch: LabeledBatch, features: Tensor) -> nn.Linear:
    """Return the layer that maps the net's features to the method's logits, on the assumption that it is linear.

    The method predicts while the net returns the basis vectors and zero in place of the `features` of `batch`. This
    finds a second head, or a mean of heads, wherever the method keeps it.
    """
    net, feature_dim = algorithm.get_net(algorithm.ema_model), features.shape[1]
    probes = _PROBE_SCALE * torch.eye(feature_dim + 1, feature_dim, device=features.device)
    with evaluation_mode(net):
        probe_outputs = {"feat": probes, "logits": net(probes, only_fc=True)}

    def replace_outputs(_: nn.Module, __: object, options: dict[str, object], outputs: object) -> object:
        if isinstance(outputs, dict):
            return outputs | probe_outputs
        return outputs if options.get("only_fc") else probes

    offset = torch.zeros(algorithm.num_classes, device=features.device)
    bare_predictor = partial(Predictor, net, algorithm.get_prediction_head(net), None, offset)
    with (
        net.register_forward_hook(replace_outputs, with_kwargs=True, prepend=True),
        patch_temporarily(algorithm, build_predictor=lambda _: bare_predictor(), frozen_logits=None),
    ):
        probe_batch = LabeledBatch(x_lb=batch["x_lb"], y_lb=torch.zeros(len(probes), dtype=torch.long))
        logits = torch.from_numpy(compute_logits(algorithm, [probe_batch]).logits)
    head = nn.Linear(feature_dim, algorithm.num_classes, device="meta")
    head.load_state_dict({"weight": (logits[:-1] - logits[-1]).T / _PROBE_SCALE, "bias": logits[-1]}, assign=True)
    return head.to(features.device)
