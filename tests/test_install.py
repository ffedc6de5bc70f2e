"""The package as pip installs it, outside the checkout."""

import shutil
import subprocess
import sys
import sysconfig
import tomllib
import venv
from pathlib import Path

import pytest
from support import ROOT, Run, format_assignments, run_python

import usb_simis
from usb_simis.testing.toy_runs import CONVERGING_RUN, SHORT_RUN

SOURCE_PATHS = ["usb_simis", "algorithms", "config", "setup.py", "pyproject.toml", "README.md", "LICENSE"]
OFFLINE_PIP_FLAGS = ["--no-deps", "--no-index", "--no-build-isolation"]


def run_subprocess(*argv):
    """Run `argv`, assert that it succeeds without a resource leak warning, and return its stdout."""
    result = subprocess.run(list(map(str, argv)), capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    assert "leaked" not in result.stderr
    return result.stdout


@pytest.fixture
def source_directory(tmp_path):
    directory = tmp_path / "source"
    directory.mkdir()
    for name in SOURCE_PATHS:
        (shutil.copytree if (ROOT / name).is_dir() else shutil.copy)(ROOT / name, directory / name)
    return directory


def create_environment(*requirements):
    """Install `requirements` in a new virtual environment, and return its Python executable.

    The environment imports dependencies from the current site-packages, without running the .pth files there.
    """
    venv.create("env", symlinks=True)
    site_packages = next(Path("env").absolute().glob("lib/*/site-packages"))
    run_subprocess(sys.executable, "-m", "pip", "install", *OFFLINE_PIP_FLAGS, "--target", site_packages, *requirements)
    (site_packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))
    return Path("env/bin/python").absolute()


def test_wheel_install_runs_the_demo(source_directory):
    run_subprocess(sys.executable, "-m", "pip", "wheel", *OFFLINE_PIP_FLAGS, source_directory)
    python = create_environment(next(Path().glob("*.whl")))
    shutil.rmtree(source_directory)
    assert "/env/lib/" in run_subprocess(python, "-c", "import usb_simis; print(usb_simis.__file__)")
    run_subprocess(python, "-m", "usb_simis", "train", "demo", "--out", "run")
    assert Run("run").results["test"]["balanced_accuracy"] > 0.7


def test_git_url_install_trains_a_third_party_plugin(source_directory):
    git = ["git", "-C", source_directory, "-c", "user.name=test", "-c", "user.email=test@example.org"]
    for arguments in (["init"], ["add", "."], ["commit", "-m", "source"]):
        run_subprocess(*git, *arguments)
    plugin_directory = shutil.copytree(ROOT / "examples/shapes_plugin", source_directory.parent / "plugin")
    python = create_environment(f"git+file://{source_directory}", plugin_directory)
    script = "import semilearn.core.utils as u; print('simis' in u.IMB_ALGORITHMS, 'growing_fixmatch' in u.ALGORITHMS)"
    assert run_subprocess(python, "-c", script).split() == ["True", "True"]
    run_subprocess(python, "-m", "usb_simis", "train", "demo", *format_assignments(SHORT_RUN), "--out", "demo")
    assert Run("demo").results["steps"] == 6
    assignments = ["dataset=shapes", "net=tiny_cnn", "num_train_iter=200", "epoch=4"]
    run_subprocess(python, "-m", "usb_simis", "train", *assignments, "--method", "growing_fixmatch", "--out", "run")
    assert Run("run").results["test"]["balanced_accuracy"] > 0.9
    assert Run("run").read_metric("simis/added")[-1] > 0


def test_example_plugin_passes_the_contract_suite_and_its_model_predicts_without_it(data):
    plugin_directory = shutil.copytree(ROOT / "examples/shapes_plugin", "plugin")
    pip_command = [sys.executable, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation"]
    run_subprocess(*pip_command, "--target", "site", "./plugin")
    environment = {"PYTHONPATH": str(Path("site").absolute())}
    assert "14 passed" in run_python("-m", "pytest", Path(plugin_directory, "test_methods.py"), env=environment).stdout
    arguments = ["scratch", *format_assignments(CONVERGING_RUN), "--data", data, "--out", "comparison", "--seeds", "0"]
    run_python("-m", "usb_simis", "compare", *arguments, "--methods", "balanced_head", env=environment)
    predictions = usb_simis.predict("comparison/balanced_head_seed0", data / "test")
    assert [prediction.label for prediction in predictions] == ["amber"] * 5 + ["blue"] * 5 + ["clover"] * 5


@pytest.mark.parametrize("module_name", ["usb_simis.algorithms.combinations", "usb_simis.training.lifecycle"])
def test_methods_are_registered_when_the_plugin_is_imported_before_usb(module_name):
    result = run_python("-c", f"import {module_name}, semilearn.core.utils as u; print(*u.IMB_ALGORITHMS.keys())")
    assert {"simis", "abc_simis", "posthoc_la"} <= set(result.stdout.split())
    assert "did not load" not in result.stderr


def test_dependencies_include_torchaudio():
    assert "torchaudio" in tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


def test_libraries_can_look_for_aim_while_usb_is_imported():
    script = """
import importlib.util, sys
def look_for_aim(event, arguments):
    if event == "import" and arguments[0] == "semilearn.core":
        print(importlib.util.find_spec("aim").name)
sys.addaudithook(look_for_aim)
import semilearn
"""
    assert run_python("-c", script).stdout.split()[0] == "aim"
