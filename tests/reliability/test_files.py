"""Untrusted files run no code, images take precedence over caches, and commands write only to documented paths."""

import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from support import format_assignments, get_training_error, read_csv, run_command, run_python, train_run

from usb_simis.data import decoding
from usb_simis.data.cache_directory import get_cache_directory
from usb_simis.data.image_cache import decode_images
from usb_simis.runs.model_file import read_model
from usb_simis.testing.toy_runs import CLASSES, SHORT_RUN, write_dataset


class CodeExecutionProbe:
    """An object that creates the directory `executed` when it is unpickled."""

    def __reduce__(self):
        return os.mkdir, ("executed",)


def test_untrusted_checkpoints_weights_and_configs_run_no_code(data):
    torch.save({"model": CodeExecutionProbe(), "ema_model": {}, "it": 0, "epoch": 0}, "untrusted.pth")
    assert "more than tensors" in get_training_error(data, resume=True, load_path="untrusted.pth")
    for net, path in (
        ("vit_tiny_patch2_32", "untrusted.pth"),
        ("vit_tiny_patch2_32", Path("untrusted.pth").absolute().as_uri()),
        ("timm/resnet10t", "untrusted.pth"),
    ):
        assert "did not load" in get_training_error(data, net=net, use_pretrain=True, pretrain_path=path)
    assert "not a usb-simis model file" in run_command("predict", "untrusted.pth", data).stderr
    Path("untrusted.yaml").write_text("seed: !!python/object/apply:os.mkdir [executed]")
    assert "not valid YAML" in get_training_error(data, "untrusted.yaml")
    assert not Path("executed").exists()


@pytest.mark.parametrize(
    "overrides",
    [{"net": "timm/hf-hub:someone/model"}, {"net": "os.system"}, {"preprocessing": {"size": 10**6}}, {"classes": []}],
)
def test_predict_rejects_invalid_model_metadata(trained_run, data, overrides):
    metadata = read_model(trained_run.path)[1].model_dump()
    for key, value in overrides.items():
        metadata[key] = metadata[key] | value if isinstance(value, dict) else value
    tensors = load_file(trained_run.path / "model.safetensors")
    save_file(tensors, "untrusted", {"format": "1", "usb_simis": json.dumps(metadata)})
    assert run_command("predict", "untrusted", data).status == 2


# Runs each argument as a command, then prints every path that was modified and every network event.
AUDIT_SCRIPT = """
import os, sys
import filelock  # Imported before the audit, because it probes the temporary directory with relative paths.
def record_access(event, arguments):
    if event == "open" and arguments[2] & (os.O_WRONLY | os.O_RDWR) or event in ("os.mkdir", "os.remove", "os.rename"):
        if not isinstance(arguments[0], int) and not (event == "os.mkdir" and os.path.isdir(arguments[0])):
            accessed.append(os.path.abspath(os.fsdecode(arguments[0])))
    elif event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        accessed.append(event)
accessed = []
sys.dont_write_bytecode = True
sys.addaudithook(record_access)
from usb_simis.cli.app import main
for command in sys.argv[1:]:
    try:
        main(command.split())
    except SystemExit as error:
        assert error.code == 0
print("", *accessed, sep="\\naccessed ")
"""


def test_commands_write_only_to_output_and_cache_and_use_no_network(data, tmp_path):
    assignments = " ".join(format_assignments(SHORT_RUN))
    commands = [f"check {data}", f"train scratch {assignments} --data {data} --method fixmatch_foc --out out/run"]
    commands += [f"predict out/run {data} --out out/p.csv", f"evaluate out/run {data}", "report out/run", "doctor"]
    commands += [f"cluster out/run {data} --out out/clusters"]
    (tmp_path / "tmp").mkdir()
    (tmp_path / "home").mkdir()
    env = {"TMPDIR": str(tmp_path / "tmp"), "HOME": str(tmp_path / "home")}
    accessed = run_python("-c", AUDIT_SCRIPT, *commands, env=env).stdout.strip().split("\naccessed ")[1:]
    allowed_prefixes = (str(tmp_path / "out"), env["TMPDIR"], os.environ["XDG_CACHE_HOME"], os.devnull)
    allowed_prefixes += (str(tmp_path / "home/.medmnist"),)  # Importing USB creates this empty directory.
    assert str(tmp_path / "out/run/log.txt") in accessed
    assert [path for path in accessed if not path.startswith(allowed_prefixes)] == []


@pytest.fixture
def image_paths(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return sorted(write_dataset(tmp_path / "data").glob("test/*/*.png"))


def decode_pixels(image_paths):
    return np.array(decode_images(image_paths, decoding.ResizeSpec(16)).store.pixels)


@pytest.mark.parametrize("suffix", ["npy", "json"])
@pytest.mark.parametrize("byte_count", [0, 200])
def test_truncated_image_cache_is_rebuilt(image_paths, suffix, byte_count):
    expected = decode_pixels(image_paths)
    (cache_path,) = get_cache_directory().glob(f"*.{suffix}")
    os.truncate(cache_path, byte_count)
    stale_temporary_file = cache_path.with_name(f".{cache_path.name}.0123abcd.tmp")
    stale_temporary_file.touch()
    assert (decode_pixels(image_paths) == expected).all()
    assert not stale_temporary_file.exists()


def test_image_cache_retries_a_temporarily_unreadable_image(image_paths, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(decoding, "_read_file_bytes", lambda _: os.stat("/no/such/mount"))  # noqa: PTH116
        assert len(decode_images(image_paths, decoding.ResizeSpec(16)).errors) == len(image_paths)
    assert (decode_pixels(image_paths)[0] == np.array(Image.open(image_paths[0]))).all()


def test_compare_rejects_images_that_changed_after_completion(tmp_path):
    root = write_dataset(tmp_path / "data")
    arguments = ["compare", "scratch", *format_assignments(SHORT_RUN), f"--data={root}", "--out=out"]
    arguments += ["--seeds=0", "--methods=abc"]
    assert run_command(*arguments).status == 0
    shutil.copy(root / f"test/{CLASSES[0]}/000.png", root / f"test/{CLASSES[0]}/001.png")
    result = run_command(*arguments)
    assert result.status == 2
    assert "the test images or their labels have changed" in result.stderr


def test_path_with_a_tilde_and_no_such_user_is_literal(data):
    shutil.copytree(data, "~old photos")
    train_run("~old photos", out="~old run")
    assert run_command("predict", "~old run", "~old photos", "--out=~old.csv").status == 0
    assert len(read_csv("~old.csv")) == 78


def test_train_rejects_a_file_name_that_is_too_long(data):
    assert "File name too long" in get_training_error(data, out="x" * 300)
    assert "no file or directory" in get_training_error("x" * 300)


@pytest.mark.parametrize("assignments", ["algorithm=foc imb_algorithm=\udcff", "keep_classes=2 dataset=\udcff"])
def test_train_error_escapes_a_value_that_is_not_valid_unicode(assignments):
    result = run_command("train", "demo", *assignments.split())
    assert result.status == 2
    assert r"'\udcff'" in result.stderr
