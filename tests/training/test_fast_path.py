"""The fast training step, on the available device. The tests marked gpu require CUDA."""

from functools import partial

import pytest
import torch
from algorithm_support import create_algorithm, train_algorithm
from semilearn.nets import vit_tiny_patch2_32
from support import train_run

from usb_simis.nets import Classifier
from usb_simis.nets.acceleration import get_weak_view_slice
from usb_simis.testing.toy_runs import CONVERGING_RUN
from usb_simis.training import net_setup
from usb_simis.training.adapters import CPUFeatureQueue
from usb_simis.training.launch import configure_run


def list_enabled_optimizations(config, **settings):
    resolved = configure_run(config, settings).settings
    return [name for name in ("amp", "use_cat", "detach_weak", "compile") if getattr(resolved, name)]


def test_optimizations_are_enabled_by_default_and_settings_override_them(monkeypatch, stub_gpu):
    paper_config = "paper/cifar10_1500_100"
    monkeypatch.setattr("usb_simis.training.resolution.has_bfloat16", lambda _: True)
    monkeypatch.setattr("usb_simis.nets.acceleration._can_compile", lambda: True)
    monkeypatch.setattr("torch.cuda.is_available", lambda: False)
    assert list_enabled_optimizations(paper_config) == ["amp", "use_cat", "detach_weak"]
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    assert list_enabled_optimizations("demo") == ["amp", "use_cat", "detach_weak"]
    assert list_enabled_optimizations(paper_config) == ["amp", "use_cat", "detach_weak", "compile"]
    assert list_enabled_optimizations(paper_config, amp=False, use_cat=True, compile=False) == ["use_cat"]
    assert list_enabled_optimizations("demo", algorithm="comatch") == ["amp", "use_cat"]
    assert list_enabled_optimizations("demo", algorithm="comatch", detach_weak=True) == ["amp", "use_cat"]
    assert list_enabled_optimizations("text") == ["amp"]


@pytest.mark.parametrize("base", ["adamatch", "dash", "fixmatch", "flexmatch", "freematch", "softmatch", "uda"])
def test_detach_weak_does_not_change_the_weights_of_a_net_without_batch_norm(data, base):
    def build_linear_net(num_classes, **_):
        return Classifier(torch.nn.Flatten(), 3 * 16 * 16, num_classes)

    settings = {"algorithm": base, "amp": False, "lr": 1e-3, "p_cutoff": 0.4, "overwrite": True}
    weights = []
    for detach_weak in (True, False):
        algorithm = train_algorithm(data, net_builder=build_linear_net, detach_weak=detach_weak, **settings)
        assert get_weak_view_slice(algorithm.model, torch.zeros(30)) == (slice(6, 18) if detach_weak else None)
        weights.append(algorithm.model.state_dict())
    torch.testing.assert_close(*weights, atol=1e-5, rtol=1e-3)


def test_fused_attention_matches_usb_attention():
    settings, images = configure_run("demo", {"net": "vit_tiny_patch2_32"}).settings, torch.randn(2, 3, 32, 32)
    fused = net_setup.build_net(vit_tiny_patch2_32, settings, {"num_classes": 3}).eval()
    reference = vit_tiny_patch2_32(num_classes=3).eval()
    reference.load_state_dict(fused.state_dict())
    assert type(fused.blocks[0].attn) is not type(reference.blocks[0].attn)
    torch.testing.assert_close(fused(images), reference(images), atol=1e-4, rtol=1e-4)


def test_traced_step_trains_to_the_eager_weights(data, monkeypatch):
    """Tracing is the part of torch.compile that this package can break, and it requires no C++ compiler."""
    trace_function = partial(torch.compile, backend="aot_eager", dynamic=False, fullgraph=True)
    monkeypatch.setattr(torch, "compile", lambda function, **_: trace_function(function))
    eager = train_run(data, compile=False, amp=False, out="eager")
    compiled = train_run(data, compile=True, amp=False, out="compiled")
    torch.testing.assert_close(eager.checkpoint["model"], compiled.checkpoint["model"], atol=1e-4, rtol=1e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("base", "method"), [("fixmatch", "simis_la"), ("remixmatch", "simis"), ("fixmatch", "daso_simis")]
)
def test_compiled_run_converges_on_a_gpu(data, base, method):
    settings = CONVERGING_RUN | {"num_train_iter": 120}  # ReMixMatch has not converged after 60 steps.
    run = train_run(data, "--method", method, algorithm=base, compile=True, **settings)
    assert "on cuda" in run.log
    assert run.results["test"]["balanced_accuracy"] > 0.9


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_feature_queue_prototypes_are_the_class_means_of_the_newest_features(device):
    queue = CPUFeatureQueue(num_classes=3, feat_dim=1, queue_length=2)
    for features, labels in (([1.0, 3, 10], [0, 0, 1]), ([7.0], [0])):
        queue.enqueue(torch.tensor(features, device=device)[:, None], torch.tensor(labels, device=device))
    assert (queue.prototypes.device.type, queue.prototypes.flatten().tolist()) == (device, [5, 10, 0])


@pytest.mark.gpu
def test_hooks_do_not_synchronize_with_the_gpu_between_log_steps(data):
    algorithm = create_algorithm(data, **CONVERGING_RUN | {"num_train_iter": 15, "epoch": 1})
    call_hook = algorithm.call_hook

    def call_hook_without_sync(*args, **kwargs):
        torch.cuda.set_sync_debug_mode("error" if 2 < algorithm.it < 14 else "default")
        try:
            return call_hook(*args, **kwargs)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    algorithm.call_hook = call_hook_without_sync
    algorithm.train()
    assert algorithm.it == 15
