from types import SimpleNamespace

import pytest
import timm
import torch
from huggingface_hub.errors import GatedRepoError
from safetensors.torch import save_file

from usb_simis import InputError
from usb_simis.nets.factory import build_net


@pytest.mark.parametrize("name", ["test_resnet", "test_resnet@2", "test_vit", "test_convnext@2"])
@pytest.mark.parametrize("defect", ["partial", "prefixed"])
def test_build_net_rejects_incomplete_weights(name, defect):
    weights = timm.create_model(name.partition("@")[0]).state_dict()
    save_file(weights, "complete.safetensors")
    build_net(f"timm/{name}", 2, True, "complete.safetensors", 160)
    prefixed = {f"backbone.{key}": value for key, value in weights.items()}
    save_file(prefixed if defect == "prefixed" else dict(list(weights.items())[1:]), "defective.safetensors")
    with pytest.raises(InputError, match=r"did not load from defective"):
        build_net(f"timm/{name}", 2, True, "defective.safetensors", 160)


def test_build_net_needs_no_weights_for_dropped_stages():
    weights = timm.create_model("test_resnet").state_dict()
    save_file({key: value for key, value in weights.items() if not key.startswith("layer4")}, "first.safetensors")
    net = build_net("timm/test_resnet@3", 2, True, "first.safetensors")
    assert torch.equal(net.features.stages.conv1[0].weight, weights["conv1.0.weight"])


@pytest.mark.parametrize(
    ("name", "feature_dim"), [("resnet18@3", 256), ("convnext_atto@3", 160), ("swin_tiny_patch4_window7_224@2", 192)]
)
def test_stage_suffix_keeps_that_many_stages(name, feature_dim):
    assert build_net(f"timm/{name}", 2, img_size=64)(torch.zeros(2, 3, 64, 64))["feat"].shape == (2, feature_dim)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (GatedRepoError("gated", response=SimpleNamespace(status_code=401, headers={}, request=None)), "HF_TOKEN"),
        (OverflowError("timeout value is too large"), "HF_HUB_ETAG_TIMEOUT"),
        (OSError(28, "No space left on device"), "No space left"),
    ],
)
def test_download_error_names_its_cause(monkeypatch, error, expected):
    def fail_request(_):
        raise error

    monkeypatch.setattr("usb_simis.nets.timm_nets.get_hf_file_metadata", fail_request)
    with pytest.raises(InputError, match=expected) as raised:
        build_net("timm/resnet18.a1_in1k", 2, True)
    assert "network" not in str(raised.value)
