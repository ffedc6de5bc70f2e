"""Process-wide test setup and shared fixtures."""

import os
import shutil
import signal
from types import SimpleNamespace

# Set before torch is imported. Tests run in parallel, and must use neither the network nor cached weights.
os.environ.update(OMP_NUM_THREADS="1", HF_HUB_OFFLINE="1", WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ["HF_HUB_CACHE"] = os.path.join(os.devnull, "hub")  # noqa: PTH118

import pytest
import torch
from hypothesis import settings
from support import get_usb_checkout, train_run

from usb_simis.testing.toy_runs import CONVERGING_RUN, write_dataset

# Tests compare a GPU's results exactly, and with a CPU's.
torch.backends.cudnn.deterministic, torch.backends.cudnn.allow_tf32 = True, False
settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
settings.load_profile("seeded")
# A shell script starts its background jobs with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("requires a CUDA device")


@pytest.fixture(autouse=True)
def _isolate_directories(tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("XDG_CACHE_HOME", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(tmp_path_factory.getbasetemp() / "cache"))


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """The directory of a separable, long-tailed, three-class dataset. It is shared, so tests must not modify it."""
    return write_dataset(tmp_path_factory.mktemp("data"))


@pytest.fixture
def stub_hub(monkeypatch):
    """Replace downloads with seeded random weights, and reduce DINOv2 to one block and automatic runs to a minimum."""
    import timm

    create_model = timm.create_model

    def create_random_model(name, pretrained=False, **options):
        with torch.random.fork_rng():
            torch.manual_seed(0)
            return create_model(name, **({"depth": 1, "init_values": 1.0} | options if "dinov2" in name else options))

    monkeypatch.setattr(timm, "create_model", create_random_model)
    monkeypatch.setattr("usb_simis.nets.timm_nets._find_cached_weights", lambda _: None)
    monkeypatch.setattr("usb_simis.training.auto_values._MAX_IMAGE_SIZE", 28)
    monkeypatch.setattr("usb_simis.training.auto_values._MIN_IMAGE_SIZE", 28)
    monkeypatch.setattr("usb_simis.training.auto_values._MIN_STEPS", 10)
    monkeypatch.setattr("usb_simis.training.auto_values._GPU_MIN_STEPS_FACTOR", 1)


@pytest.fixture
def stub_gpu(monkeypatch):
    """Two GPUs whose attributes a test may change, under a torch with binaries for 7.5 and 8.0 and PTX for 9.0."""
    from usb_simis.nets import devices

    gpu = SimpleNamespace(capability=(8, 6), total_memory=80 * 2**30)
    stubs = {
        "is_available": lambda: True,
        "device_count": lambda: 2,
        "current_device": lambda: 0,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_90a", "compute_90"],
        "get_device_capability": lambda _=None: gpu.capability,
        "is_bf16_supported": lambda **_: True,
        "get_device_name": lambda _=None: "Stub GPU",
        "get_device_properties": lambda _: gpu,
    }
    for name, stub in stubs.items():
        monkeypatch.setattr(torch.cuda, name, stub)
    monkeypatch.setattr(devices, "_check_kernels", devices._check_kernels.__wrapped__)
    return gpu


@pytest.fixture(scope="session")
def trained_run(data, tmp_path_factory):
    """A run of the scratch preset that has converged on `data`."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
        return train_run(data, out=tmp_path_factory.mktemp("trained") / "run", **CONVERGING_RUN)


@pytest.fixture
def browser():
    """A Playwright browser that uses the installed Chromium."""
    executable = shutil.which("chromium") or shutil.which("google-chrome")
    if executable is None:
        pytest.skip("requires Chromium")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable)


@pytest.fixture(params=["pypi", "github"])
def usb_environment(request):
    """The environment variables that make a subprocess import USB from PyPI or from the GitHub checkout."""
    return {} if request.param == "pypi" else {"PYTHONPATH": str(get_usb_checkout())}
