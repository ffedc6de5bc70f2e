"""USB's train.py and Trainer, run in subprocesses against USB's PyPI and GitHub versions."""

import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from semilearn import get_config
from semilearn.core.utils import over_write_args_from_file
from support import ROOT, TORCHRUN, Run, get_training_error, get_usb_checkout, have_equal_weights, run_python

from usb_simis.settings.yaml_files import dump_yaml, read_settings_sources, read_yaml
from usb_simis.testing.toy_runs import CONVERGING_RUN, SHORT_RUN
from usb_simis.training.merging import combine_settings
from usb_simis.training.resolution import resolve_settings

SCRIPTS_PATH = Path(__file__).with_name("entry_point_scripts.py")
# The launch settings of USB's config files, with values written as they are there.
USB_LAUNCH_SETTINGS = {
    "gpu": "None",
    "clip": 0.0,
    "amp": False,
    "use_cat": True,
    "multiprocessing_distributed": True,
    "save_dir": ".",
    "save_name": "run",
    "resume": True,
    "overwrite": True,
    "load_path": "run/latest_model.pth",
}
UNGUARDED_SCRIPT = """
import pytest, semilearn
from semilearn.core.hooks import aim
args = semilearn.get_config({"net": "wrn_28_2"})
print(*next(iter(semilearn.get_data_loader(args, [1, 2], 2, data_sampler=None, num_workers=1))).tolist())
pytest.raises(RuntimeError, aim.aim.Run, repo="runs").match("use_aim")
"""

requires_two_ranks = pytest.mark.skipif(torch.cuda.device_count() == 1, reason="two ranks cannot share a GPU")


@pytest.fixture
def data_settings(data):
    return {"dataset": "folder", "data_dir": str(data)}


def write_config(**settings):
    Path("config.yaml").write_text(dump_yaml(settings))
    return Path("config.yaml").absolute()


def list_usb_simis_configs(base):
    """Return the SimiS config files in USB's repository for the algorithms that match the glob `base`."""
    return sorted((get_usb_checkout() / "config/classic_cv_imb").glob(f"{base}_simis/*_simis_*.yaml"))


def copy_train_py():
    """Copy train.py out of the checkout, so that it imports the installed USB unless PYTHONPATH names another."""
    return shutil.copy(get_usb_checkout() / "train.py", ".")


def run_train_py(*arguments, env=None, status=0):
    return run_python(copy_train_py(), *arguments, env=env, status=status)


def load_rank_states():
    return [torch.load(f"rank{rank}.pth", map_location="cpu") for rank in range(2)]


def test_emulated_train_py_trains_simis(data_settings, usb_environment):
    config = write_config(
        imb_algorithm="simis", simis_la=True, **USB_LAUNCH_SETTINGS, **data_settings, **CONVERGING_RUN
    )
    run_python(SCRIPTS_PATH, "emulate_train_py", config, env=usb_environment)
    assert Run("run").results["test"]["balanced_accuracy"] > 0.9
    assert Run("run").read_metric("simis/added")[-1] > 0


@pytest.mark.parametrize("method", ["foc", "fixmatch_foc"])
def test_train_py_trains_overclustering(data_settings, usb_environment, method):
    config = write_config(algorithm=method, **USB_LAUNCH_SETTINGS, **data_settings, **CONVERGING_RUN)
    run_train_py("--c", config, env=usb_environment)
    assert Run("run").results["test"]["clusters"]["accuracy"] > 0.9


def test_unmanaged_run_has_the_same_weights_as_with_compatibility_patches_only(usb_environment):
    settings = {"dataset": "cifar10", "num_classes": 3, "num_labels": 6, "batch_size": 2}
    config = write_config(**settings, num_train_iter=4, num_eval_iter=4, num_workers=0, seed=3)
    (has_simis, digest), (patches_only_has_simis, patches_only_digest) = (
        run_python(SCRIPTS_PATH, "emulate_train_py", config, env=usb_environment | {"USB_SIMIS": mode}).stdout.split()[
            -2:
        ]
        for mode in ("", "repairs")
    )
    assert (has_simis, patches_only_has_simis) == ("True", "False")
    assert digest == patches_only_digest


def test_trainer_expands_the_dataset_of_a_custom_loader(usb_environment):
    result = run_python(SCRIPTS_PATH, "emulate_notebook", "simis_la", "imb_algorithm", env=usb_environment)
    has_changed, labeled_count, accuracy = result.stdout.split()[-3:]
    assert has_changed == "True"
    assert int(labeled_count) > 27
    assert float(accuracy) > 0.9


def test_github_trainer_trains_a_builtin_method():
    env = {"PYTHONPATH": str(get_usb_checkout())}
    result = run_python(SCRIPTS_PATH, "emulate_notebook", "fixmatch", "algorithm", env=env)
    assert result.stdout.split()[-3:-1] == ["True", "27"]


@requires_two_ranks
def test_spawned_ranks_have_equal_weights_and_added_images(data_settings):
    config = write_config(imb_algorithm="simis_la", **data_settings, **CONVERGING_RUN)
    run_python(SCRIPTS_PATH, "spawn_two_ranks", config)
    first, second = load_rank_states()
    assert len(first["added"]) > 0
    torch.testing.assert_close(first, second, rtol=0, atol=0)


@requires_two_ranks
@pytest.mark.parametrize("method", ["foc", "simmatch_foc"])
def test_spawned_ranks_have_equal_cluster_heads(data_settings, method):
    config = write_config(algorithm=method, foc_detach=False, **data_settings, **SHORT_RUN)
    run_python(SCRIPTS_PATH, "spawn_two_ranks", config)
    torch.testing.assert_close(*load_rank_states(), rtol=0, atol=0)


def test_config_file_overrides_script_settings_but_not_flags(monkeypatch):
    monkeypatch.setattr("sys.argv", ["script.py", "--uratio=3"])
    monkeypatch.setattr("sys.excepthook", sys.excepthook)
    args = get_config({"seed": 5, "lr": 0.5, "uratio": 3})
    over_write_args_from_file(args, str(write_config(imb_algorithm="simis", lr=0.25, uratio=7)))
    assert (args.seed, args.lr, args.uratio, args.simis_beta) == (5, 0.25, 3, "N/K")


def test_usb_configs_pass_validation():
    configs = [resolve_settings(combine_settings(read_settings_sources(path))) for path in list_usb_simis_configs("*")]
    assert len(configs) == 26
    assert sum(config.values["simis_la"] for config in configs) == 2


@pytest.mark.parametrize("base", ["fixmatch", "remixmatch"])
def test_train_py_trains_usb_configs(base, data_settings, usb_environment):
    settings = read_yaml(next(path for path in list_usb_simis_configs(base) if "cifar10_" in path.name))
    settings |= data_settings | {"num_classes": 3, "num_train_iter": 2, "epoch": 2}
    settings |= {"num_labels": 3, "lb_imb_ratio": 3, "ulb_num_labels": None, "ulb_imb_ratio": 1}
    run_train_py("--c", write_config(**settings), env=usb_environment)
    run = Run(Path(settings["save_dir"], settings["save_name"]))
    assert (run.results["algorithm"], run.results["steps"], len(run.read_metric("simis/added"))) == (base, 2, 2)


def test_train_py_applies_flags_and_protects_an_existing_run():
    config = write_config(extends=str(ROOT / "config/demo.yaml"), save_dir=".", save_name="run", seed=7, **SHORT_RUN)
    run_train_py("--c", config, "--seed", 2)
    assert Run("run").results["seed"] == 2
    assert "already contains a run" in run_train_py("--c", config, status=2).stderr
    Path("run/latest_model.pth").write_text("truncated")
    result = run_train_py("--c", config, "--seed", 2, "--resume", status=2)
    assert "is corrupt" in result.stderr
    assert "Traceback" not in result.stderr
    assert Run("run").results["seed"] == 2


def test_train_py_saves_on_sigterm_and_resumes_exactly(data_settings):
    settings = USB_LAUNCH_SETTINGS | data_settings | SHORT_RUN | {"num_train_iter": 90, "num_eval_iter": 90}
    config = write_config(imb_algorithm="simis_plus", **settings)
    argv = [sys.executable, copy_train_py(), "--c", config]
    with subprocess.Popen(argv, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "step 4/" in line)
        process.terminate()
        process.communicate(timeout=60)
    saved_step = Run("run").checkpoint["it"]
    assert process.returncode == -signal.SIGTERM
    assert 4 <= saved_step < 90
    run_train_py("--c", config)
    assert f"Resumed at step {saved_step} " in Run("run").log
    resumed_weights = Run("run").checkpoint["model"]
    shutil.rmtree("run")
    run_train_py("--c", config)
    assert have_equal_weights(resumed_weights, Run("run").checkpoint["model"])


@requires_two_ranks
def test_train_py_runs_under_torchrun(data_settings):
    config = write_config(imb_algorithm="simis_plus", **USB_LAUNCH_SETTINGS, **data_settings, **SHORT_RUN)
    run_python(*TORCHRUN[1:], copy_train_py(), "--c", config)
    assert (Run("run").checkpoint["usb_simis"]["ranks"], Run("run").results["steps"]) == (2, 6)


def test_usb_script_requires_neither_a_main_guard_nor_aim(data):
    Path("script.py").write_text(UNGUARDED_SCRIPT)
    assert run_python("script.py").stdout.split() == ["1", "2"]
    assert "use_aim" in get_training_error(data, use_aim=True)
