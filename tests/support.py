"""Synthetic datasets, and helpers that run usb-simis and read its outputs."""

import contextlib
import csv
import io
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from PIL import Image

from usb_simis.cli.app import main
from usb_simis.testing.toy_runs import SHORT_RUN

ROOT = Path(__file__).parents[1]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
TORCHRUN += ["--nproc-per-node=2"]


def write_unique_images(*paths):
    """Write an image of random pixels to each of `paths`."""
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        rng = np.random.default_rng(list(os.fsencode(path)))
        Image.fromarray(rng.integers(0, 256, (16, 16, 3), dtype=np.uint8)).save(path)


def read_csv(path, delimiter=","):
    with Path(path).open(newline="", encoding="utf-8-sig") as file:
        return list(csv.DictReader(file, delimiter=delimiter))


def write_csv(path, rows, encoding="utf-8"):
    """Write `rows`, which are dictionaries with the same keys."""
    with Path(path).open("w", newline="", encoding=encoding) as file:
        writer = csv.DictWriter(file, list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
    return path


def write_ecotaxa(path, rows, has_type_row=True, encoding="utf-8"):
    """Write an EcoTaxa export of (object, image, rank, category, status) `rows`. `types` adds the column type row."""
    header = "object_id img_file_name img_rank object_annotation_category object_annotation_status sample_id"
    lines = [header.split(), *([["[t]", "[t]", "[f]", "[t]", "[t]", "[t]"]] if has_type_row else [])]
    lines += [[*map(str, row), "net_1"] for row in rows]
    path.write_text("".join("\t".join(line) + "\n" for line in lines), encoding=encoding)
    return path


def read_files(directory):
    """Map each visible file directly in `directory` to its content."""
    return {path.name: path.read_bytes() for path in Path(directory).glob("[!.]*") if path.is_file()}


def run_command(*arguments):
    """Run usb-simis in this process, and return its `status`, `stdout` and `stderr`."""
    stdout, stderr = io.StringIO(), io.StringIO()
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr), pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return SimpleNamespace(status=exit_info.value.code, stdout=stdout.getvalue(), stderr=stderr.getvalue())


def run_python(*arguments, env=None, status=0, timeout=None):
    """Run Python in a subprocess that can import this module, and assert that it exits with `status`."""
    env = dict(env or {})
    env["PYTHONPATH"] = os.pathsep.join(
        filter(None, [env.get("PYTHONPATH"), os.environ.get("PYTHONPATH"), str(ROOT / "tests")])
    )
    argv = [sys.executable, *map(str, arguments)]
    result = subprocess.run(argv, env=os.environ | env, capture_output=True, text=True, timeout=timeout)
    assert result.returncode == status, result.stderr[-3000:]
    return result


def format_assignments(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def attempt_training(data, *arguments, out="run", **settings):
    """Run `train` with `settings` over `SHORT_RUN`, and return the command's result.

    If `data` is provided and `arguments` does not start with a config, the config is the scratch preset.
    """
    data_arguments = ["--data", data] if data else []
    if data and (not arguments or str(arguments[0]).startswith("--") or "=" in str(arguments[0])):
        arguments = ("scratch", *arguments)
    return run_command("train", *arguments, *format_assignments(SHORT_RUN | settings), *data_arguments, "--out", out)


def train_run(data, *arguments, out="run", **settings):
    """Call `attempt_training`, assert that it succeeds, and return the `Run`."""
    result = attempt_training(data, *arguments, out=out, **settings)
    assert result.status == 0, result.stderr
    return Run(out)


def get_training_error(data, *arguments, **settings):
    """Return the stderr of a training command that must fail before it creates the run directory."""
    result = attempt_training(data, *arguments, **settings)
    assert result.status == 2, result.stderr
    assert not Path("run").exists()
    return result.stderr


def check_data(*arguments):
    """Return the output of `check --json`."""
    result = run_command("check", *arguments, "--json")
    assert result.status == 0, result.stderr
    return json.loads(result.stdout)


def get_check_error(*arguments):
    """Return the stderr of a `check` command that must fail."""
    result = run_command("check", *arguments)
    assert result.status == 2, result.stdout
    return result.stderr


def evaluate_run(run, data):
    """Return the output of `evaluate --json` for the model of `run` on `data`."""
    result = run_command("evaluate", run.path, data, "--json")
    assert result.status == 0, result.stderr
    return json.loads(result.stdout)


class Run:
    """The files of the run directory at `path`, read again on each access."""

    def __init__(self, path):
        self.path = Path(path)

    def read_json(self, name):
        return json.loads((self.path / name).read_text())

    @property
    def results(self):
        return self.read_json("results.json")

    @property
    def checkpoint(self):
        return torch.load(self.path / "latest_model.pth", weights_only=True)

    @property
    def log(self):
        return (self.path / "log.txt").read_text()

    def read_metric(self, key):
        """Return every logged value of the metric `key`, in step order."""
        records = map(json.loads, (self.path / "metrics.jsonl").read_text().splitlines())
        return [record[key] for record in records if key in record]


def have_equal_weights(first, second):
    """Return whether two state dictionaries have the same keys and exactly equal tensors."""
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


def get_usb_checkout():
    """Return the path of the clone of USB's repository, or skip the test if there is none."""
    if "USB_CHECKOUT" not in os.environ:
        pytest.skip("set USB_CHECKOUT to a clone of microsoft/Semi-supervised-learning")
    return Path(os.environ["USB_CHECKOUT"])
