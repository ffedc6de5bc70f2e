"""Kills runs at random times, resumes them, and compares each result with that of an uninterrupted run."""

import multiprocessing
import os
import random
import re
import shutil
import signal
import sys
import time
from contextlib import suppress
from itertools import cycle, islice
from multiprocessing.process import BaseProcess
from pathlib import Path
from typing import Annotated

import torch
import typer
from PIL import Image
from safetensors.torch import load_file
from sklearn.datasets import load_digits

METHODS = ("simis_la", "simis_plus", "foc", "simis", "fixmatch_foc")
ARGUMENTS = "scratch img_size=16 batch_size=16 epoch=4 num_eval_iter=7 labeled_fraction=0.2 foc_clusters=20 foc_turn=1"
LATEST_CHECKPOINT, PREVIOUS_CHECKPOINT = "latest_model.pth", "previous_model.pth"
CONSOLE_OUTPUT = "output.txt"  # Of the most recent process.

context = multiprocessing.get_context("forkserver")
context.set_forkserver_preload(["usb_simis.training.launch", "torch._dynamo"])  # Removes the import time of each run.


def write_digits(root: Path) -> None:
    """Write a long-tailed dataset to `root`. Its validation split makes each run also save a best checkpoint."""
    images, labels = load_digits(return_X_y=True)
    for index, (image, label) in enumerate(zip(images[:600], labels, strict=False)):
        split_name = "val" if index >= 500 else "train"
        if split_name == "val" or index < 500 - 45 * label:
            (directory := root / split_name / str(label)).mkdir(parents=True, exist_ok=True)
            Image.fromarray((15 * image).astype("uint8").reshape(8, 8)).save(directory / f"{index}.png")


def run_command(arguments: list[str], output_path: Path) -> None:
    """Run usb-simis with `arguments` in this process, with stdout and stderr redirected to `output_path`."""
    from usb_simis.cli.app import main

    with output_path.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    main(arguments)


def start_training(run_directory: Path, method: str, step_count: int) -> BaseProcess:
    """Start or resume a run of `method` in `run_directory`, on the dataset in the sibling directory `data`."""
    arguments = ["train", *ARGUMENTS.split(), f"num_train_iter={step_count}", f"--method={method}", "--resume"]
    arguments += [f"--data={run_directory.with_name('data')}", f"--out={run_directory}"]
    process = context.Process(target=run_command, args=(arguments, run_directory.with_name(CONSOLE_OUTPUT)))
    process.start()
    return process


def load_final_state(run_directory: Path) -> dict[str, object]:
    """Return the weights and the SimiS pseudo-labels of the finished run in `run_directory`."""
    checkpoint = torch.load(run_directory / LATEST_CHECKPOINT)
    return {
        "model": checkpoint["model"],
        "ema_model": checkpoint["ema_model"],
        "model_file": load_file(run_directory / "model.safetensors"),
        "added": checkpoint.get("SimiSHook", {}).get("added"),
    }


def is_saving_checkpoint(run_directory: Path) -> bool:
    return any(run_directory.glob(".*.pth.*.tmp"))


def read_saved_step(run_directory: Path) -> int | None:
    """Return the step of the most recent checkpoint in `run_directory`, or None if there is none."""
    paths = (run_directory / name for name in (LATEST_CHECKPOINT, PREVIOUS_CHECKPOINT))
    return max((torch.load(path)["it"] for path in paths if path.exists()), default=None)


def verify_resume(run_directory: Path, reference_directory: Path, method: str, step_count: int) -> int:
    """Resume the run in `run_directory`, assert that it matches `reference_directory`, and return its first step."""
    saved_step = read_saved_step(run_directory)
    process = start_training(run_directory, method, step_count)
    process.join()
    output = run_directory.with_name(CONSOLE_OUTPUT).read_text()
    match = re.search(r"(?:Resumed at|starts at) step (\d+)", output)
    assert process.exitcode == 0 and match, output
    assert saved_step in (None, int(match[1])), f"the run resumed at step {match[1]}, expected {saved_step}"
    assert not any(run_directory.glob(".*.tmp")), f"a temporary file remains in {run_directory}"
    torch.testing.assert_close(load_final_state(run_directory), load_final_state(reference_directory), rtol=0, atol=0)
    return int(match[1])


def main(
    output_directory: Path,
    kill_count: Annotated[int, typer.Option("--kills")] = 50,
    step_count: Annotated[int, typer.Option("--steps")] = 60,
    seed: int = 0,
) -> None:
    """OUTPUT_DIRECTORY must not exist. A third of the kills wait for a save to start, and a sixth use SIGTERM."""
    output_directory.mkdir(parents=True)
    write_digits(output_directory / "data")
    rng, run_directory = random.Random(seed), output_directory / "killed"
    seconds_by_method: dict[str, float] = {}
    kills_during_save = failure_count = 0
    for index, method in enumerate(islice(cycle(METHODS), kill_count)):
        if method not in seconds_by_method:
            process, start_time = start_training(output_directory / method, method, step_count), time.perf_counter()
            process.join()
            seconds_by_method[method] = time.perf_counter() - start_time
        signal_number, status = signal.SIGTERM if index % 6 == 1 else signal.SIGKILL, None
        while not status:  # Retry if the run finishes before the signal.
            shutil.rmtree(run_directory, ignore_errors=True)
            process = start_training(run_directory, method, step_count)
            process.join(rng.uniform(0, seconds_by_method[method]))
            while index % 3 == 0 and process.is_alive() and not is_saving_checkpoint(run_directory):
                pass
            assert process.pid is not None
            with suppress(ProcessLookupError):
                os.kill(process.pid, signal_number)
            process.join()
            status = process.exitcode
        kills_during_save += is_saving_checkpoint(run_directory)
        try:
            assert status == -signal_number, f"the killed run exited with status {status}, expected {-signal_number}"
            resumed_step = verify_resume(run_directory, output_directory / method, method, step_count)
            print(f"{method}: status {status}, resumed at step {resumed_step}, equal", flush=True)
        except AssertionError as error:
            failure_count += 1
            print(f"{method}: FAILED: {error}", flush=True)
    print(f"{kill_count} kills, {kills_during_save} of them during a save: {failure_count} failures")
    sys.exit(bool(failure_count))


if __name__ == "__main__":
    typer.run(main)
