"""Device selection, on stubs of torch.cuda."""

import pickle

import pytest
import torch
from support import get_training_error, run_command, train_run

import usb_simis
from usb_simis import InputError
from usb_simis.comparison.executors import count_local_slots
from usb_simis.nets import devices
from usb_simis.settings.schema import Settings
from usb_simis.settings.yaml_files import read_yaml
from usb_simis.training.launch import configure_run


@pytest.mark.parametrize("capability", [(7, 5), (8, 9), (12, 0)])
def test_auto_selects_a_supported_gpu(stub_gpu, capability):
    stub_gpu.capability = capability
    assert devices.select_device("auto", 1) == torch.device("cuda", 1)


@pytest.mark.parametrize("capability", [(6, 1), (7, 0)])
def test_gpu_without_kernels_is_named_and_the_cpu_still_works(stub_gpu, capability):
    stub_gpu.capability = capability
    with pytest.raises(InputError, match=r"no kernels for the Stub GPU.*device=cpu"):
        configure_run("demo")
    settings = configure_run("demo", {"device": "cpu", "gpu": 0, "num_train_iter": 30_000}).settings
    assert (settings.gpu, settings.compile) == (None, False)


def test_gpu_index_out_of_range_is_rejected(stub_gpu):
    with pytest.raises(InputError, match=r"gpu=2: .* 0 to 1"):
        devices.select_device("cuda", 2)


@pytest.mark.parametrize("name", ["cuda", "mps"])
def test_missing_device_is_rejected(data, trained_run, monkeypatch, name):
    monkeypatch.setattr(torch.get_device_module(name), "is_available", lambda: False)
    assert f"device={name}: torch" in get_training_error(data, device=name)
    for command in ("predict", "evaluate"):
        assert f"device={name}: torch" in run_command(command, trained_run.path, data, f"device={name}").stderr


@pytest.mark.parametrize("method", ["simis_plus", "comatch", "saw"])
def test_cpu_is_used_on_request_and_is_not_saved(data, monkeypatch, method):
    monkeypatch.setattr(torch.Tensor, "cuda", lambda *_, **__: pytest.fail("USB moved a tensor to a GPU"))
    run = train_run(data, "--method", method, device="cpu")
    assert "on cpu" in run.log
    assert "device" not in read_yaml(run.path / "config.yaml")
    assert pickle.loads(pickle.dumps(usb_simis.load(run.path, "cpu"))).device == "cpu"


@pytest.mark.parametrize(
    ("settings", "gigabytes", "core_count", "expected"),
    [
        ({}, 80, 16, 8),
        ({}, 16, 16, 4),
        ({}, 4, 16, 2),
        ({}, 80, 6, 6),
        ({"net": "vit_small_patch2_32"}, 80, 16, 2),
        ({"img_size": 96}, 80, 16, 2),
        ({"gpu": None}, 80, 3, 3),
    ],
)
def test_compare_puts_several_small_runs_on_each_gpu(stub_gpu, monkeypatch, settings, gigabytes, core_count, expected):
    stub_gpu.total_memory = gigabytes * 2**30
    monkeypatch.setattr(torch, "get_num_threads", lambda: core_count)
    assert count_local_slots([Settings(**{"gpu": 0, "batch_size": 64, "uratio": 2} | settings)]) == expected
