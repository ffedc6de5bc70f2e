import copy

import pytest
import torch
from semilearn.nets import wrn_28_2
from torch import nn

from usb_simis.nets import Classifier
from usb_simis.nets.acceleration import accelerate_net, set_weak_view_slice
from usb_simis.nets.factory import build_net
from usb_simis.nets.weak_view import list_foldable_layers
from usb_simis.nets.winograd import WinogradConv2d
from usb_simis.training.ema import FusedEMA, compute_warmup_decay


@pytest.mark.parametrize("name", ["small_cnn", "wrn_28_2", "vit_tiny_patch2_32"])
def test_accelerated_net_matches_the_original(name):
    original, images = build_net(name, 3).eval(), torch.randn(4, 3, 32, 32)
    accelerated = accelerate_net(copy.deepcopy(original), torch.bfloat16)
    assert list(accelerated.state_dict()) == list(original.state_dict())
    torch.testing.assert_close(accelerated(images), original(images), atol=1e-4, rtol=1e-4)


def test_accelerated_user_net_can_call_view_on_its_features():
    class FlatteningConv(nn.Conv2d):
        def forward(self, x):
            return super().forward(x).view(len(x), -1)

    assert accelerate_net(FlatteningConv(3, 2, 3), None)(torch.ones(1, 3, 4, 4)).shape == (1, 8)


def test_only_training_is_in_bfloat16():
    device = "cuda" if torch.cuda.is_available() else "cpu"
    net, dtypes = accelerate_net(build_net("small_cnn", 3).to(device), torch.bfloat16), []
    net.classifier.register_forward_hook(lambda _, __, output: dtypes.append(output.dtype))
    outputs = [net.train(mode)(torch.randn(2, 3, 16, 16, device=device))["logits"] for mode in (True, False)]
    assert dtypes == [torch.bfloat16, torch.float32]
    assert {output.dtype for output in outputs} == {torch.float32}


def test_weak_view_uses_the_statistics_of_the_other_views_and_has_no_gradient():
    norm = nn.BatchNorm2d(1, momentum=0.25, eps=1e-12)
    net = accelerate_net(Classifier(nn.Sequential(norm, nn.Flatten()), 1, 2), None)
    set_weak_view_slice(net, slice(1, 3))
    # The labeled and strong inputs 1, 3, 5 have mean 3, variance 8/3, and unbiased variance 4.
    x = torch.tensor([1.0, 7, 11, 3, 5]).view(5, 1, 1, 1).requires_grad_()
    features = net(x)["feat"].flatten()
    assert features.tolist() == pytest.approx([-(1.5**0.5), 2, 4, 0, 1.5**0.5], abs=1e-5)
    assert (norm.running_mean.item(), norm.running_var.item()) == pytest.approx((0.75, 1.75))
    assert (norm.training, norm.momentum) == (True, 0.25)
    (features * torch.tensor([1.0, 5, 2, 7, 3])).sum().backward()
    assert (x.grad.flatten() != 0).tolist() == [True, False, False, True, True]


@pytest.mark.parametrize(("momentum", "update_weight"), [(1, 1 / 4), (0.5, 1 / 3), (0.25, 1), (0.1, 1), (None, 1)])
def test_fused_ema_matches_the_formula(momentum, update_weight):
    model, ema_model = (nn.BatchNorm1d(1, momentum=momentum) for _ in range(2))
    for net in (model, ema_model):
        net.register_buffer("center", torch.zeros(1))
    ema = FusedEMA(model, ema_model, 0.75)
    model.weight.data.fill_(5)
    for buffer in model.buffers():
        buffer.fill_(9)
    ema.update()
    assert ema_model.weight.item() == 0.75 * 1 + 0.25 * 5
    assert (ema_model.running_mean.item(), ema_model.running_var.item()) == pytest.approx(
        (9 * update_weight, 1 + 8 * update_weight)
    )
    assert (ema_model.center.item(), ema_model.num_batches_tracked.item()) == (9, 9)


def test_ema_statistics_match_the_ema_weights():
    """Batch norm cancels a drifting bias in the training model, so it must also cancel it in the EMA model."""
    model = nn.Sequential(nn.Linear(1, 1), nn.BatchNorm1d(1))
    ema_model = copy.deepcopy(model).eval()
    ema, inputs = FusedEMA(model, ema_model, 0.98), torch.tensor([[-1.0], [1.0]])
    for _ in range(600):
        model[0].bias.data += 0.1
        model(inputs)
        ema.update()
    mean = ema_model[0](inputs).mean().item()
    assert ema_model[1].running_mean.item() == pytest.approx(mean, abs=0.01)
    assert model[1].running_mean.item() - mean == pytest.approx(0.1 * (49 - 9), abs=0.01)


def test_ema_decay_warms_up():
    assert [compute_warmup_decay(0.999, step) for step in (0, 90, 10**6)] == [0.1, 0.91, 0.999]


@pytest.mark.parametrize("shape", [(3, 64, 16, 12), (40, 64, 8, 8), (1, 64, 4, 4), (9, 64, 9, 8)])
def test_winograd_convolution_has_torchs_outputs_and_gradients(shape):
    torch.manual_seed(0)
    layer, inputs = WinogradConv2d(64, 72, 3, padding=1), torch.randn(shape, requires_grad=True)
    results = []
    for outputs in (layer(inputs), torch.conv2d(inputs, layer.weight, layer.bias, padding=1)):
        loss = outputs.square().sum() / len(inputs)
        gradients = torch.autograd.grad(loss, (inputs, layer.weight), retain_graph=True)
        (input_gradient,) = torch.autograd.grad(loss, inputs, create_graph=True)
        results.append([outputs, *gradients, *torch.autograd.grad(input_gradient.square().sum(), layer.weight)])
    assert all((actual - expected).norm() < 2e-5 * expected.norm() for actual, expected in zip(*results, strict=True))
    assert torch.equal(results[0][0], results[1][0]) == (shape[0] in (1, 9))  # Those batches use torch's convolution.


def test_winograd_replaces_only_wide_3x3_convolutions_with_stride_1(monkeypatch):
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "AVX2")
    options = [{}, {"stride": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}, {"in_channels": 32}]
    defaults = {"in_channels": 64, "out_channels": 64, "kernel_size": 3, "padding": 1}
    net = accelerate_net(nn.Sequential(*(nn.Conv2d(**defaults | changes) for changes in options)), None)
    assert [isinstance(layer, WinogradConv2d) for layer in net] == [True] + [False] * 5


def test_weak_view_with_folded_batch_norms_has_the_same_outputs(monkeypatch):
    torch.manual_seed(0)
    net, inputs = accelerate_net(wrn_28_2(num_classes=3), None), torch.randn(10, 3, 8, 8)
    set_weak_view_slice(net, slice(2, 6))
    assert len(list_foldable_layers(net)) >= 4
    folded_logits = net(inputs)["logits"]
    monkeypatch.setattr("usb_simis.nets.acceleration.list_foldable_layers", lambda _: [])
    torch.testing.assert_close(folded_logits, net(inputs)["logits"], atol=1e-4, rtol=1e-4)
