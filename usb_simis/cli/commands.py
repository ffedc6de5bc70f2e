"""The commands of usb-simis. Each imports its dependencies when it runs, so that --help imports neither torch nor USB.

A command's docstring is its help text.
"""

import atexit
import gc
import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from ..errors import InputError, TrainingError
from .arguments import (
    AssignmentArguments,
    ClusterType,
    ConfigArguments,
    DataArgument,
    DataOption,
    InputArgument,
    JSONOption,
    LabelsOption,
    OutputFormat,
    RunArgument,
    parse_settings,
    split_config_argument,
)
from .output import print_comparison_summary, print_data_summary, print_evaluation, print_training_results


@contextmanager
def _suspend_garbage_collection() -> Iterator[None]:
    """Disable the garbage collector during imports. It takes over a third of USB's import time and frees nothing."""
    module_count = len(sys.modules)
    gc.disable()
    try:
        yield
    finally:
        if len(sys.modules) > module_count:
            gc.freeze()
            atexit.register(gc.unfreeze)  # Otherwise Triton reports the frozen objects as leaks at exit.
        gc.enable()


def train_model(
    arguments: ConfigArguments = None,
    data_path: DataOption = None,
    label_paths: LabelsOption = None,
    method: Annotated[str | None, Option(help="A method of usb-simis, USB or a plugin. Default: simis_plus.")] = None,
    output_directory: Annotated[Path | None, Option("--out", help="The run directory.")] = None,
    resume: Annotated[bool, Option("--resume", help="Resume the run in the run directory.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace an existing run, and keep a backup of it.")] = False,
    from_run: Annotated[Path | None, Option(help="Reuse the data, settings and labels of this earlier run.")] = None,
) -> None:
    """Train a model."""
    with _suspend_garbage_collection():
        from ..training import launch

    config, assignments = split_config_argument(arguments)
    flags = {key: True for key, is_set in (("resume", resume), ("overwrite", overwrite)) if is_set}
    overrides = parse_settings(assignments) | flags
    run_config = launch.configure_run(
        config, overrides, data_path, method, output_directory, label_paths or (), from_run
    )
    if directory := launch.run_training(run_config):  # Only the main process has results.
        print_training_results(directory.read_results(), directory.path)


def compare_methods(
    methods: Annotated[str, Option(help="Comma-separated, such as fixmatch,simis_la. The first is the baseline.")],
    output_directory: Annotated[Path, Option("--out", help="The output directory for the runs and the summary.")],
    arguments: ConfigArguments = None,
    data_path: DataOption = None,
    seeds: Annotated[str, Option(help="Comma-separated seeds.")] = "0,1,2",
    sweeps: Annotated[
        list[str] | None, Option("--sweep", help="KEY=A,B: a setting, or config, and its values. Repeatable.")
    ] = None,
    slot_count: Annotated[
        int | None,
        Option("--jobs", min=1, help="The number of concurrent runs. Default: one per core, or 1 to 4 per GPU."),
    ] = None,
    cluster: Annotated[ClusterType | None, Option(help="Submit each run as a job, through submitit.")] = None,
    job_assignments: Annotated[
        list[str] | None, Option("--job", help="KEY=VALUE: a job parameter, such as gpus_per_node=1. Repeatable.")
    ] = None,
) -> None:
    """Train and summarize a grid of methods, seeds and settings. Repeat the command to resume it."""
    with _suspend_garbage_collection():
        from ..comparison.executors import Executor, LocalExecutor, SubmititExecutor
        from ..comparison.runner import Comparison
        from ..runs.directory import REPORT, RunDirectory
        from ..text import expand_path

    if job_assignments and not cluster:
        raise InputError("--job requires --cluster")
    directory = RunDirectory(expand_path(output_directory).absolute())
    executor: Executor = (
        SubmititExecutor(cluster.value, parse_settings(job_assignments), directory / "jobs", slot_count)
        if cluster
        else LocalExecutor(slot_count)
    )
    config, assignments = split_config_argument(arguments)
    summary = Comparison(config, assignments, data_path, directory).run(methods, seeds, sweeps or [], executor)
    print_comparison_summary(summary, directory / REPORT)
    if failed_runs := summary.failed_runs:
        first_run = failed_runs[0]
        raise TrainingError(f"{len(failed_runs)} runs failed, such as {first_run['name']}: {first_run['failure']}")


def check_data(
    data_path: DataArgument,
    assignments: AssignmentArguments = None,
    label_paths: LabelsOption = None,
    as_json: JSONOption = False,
) -> None:
    """List the classes, splits and problems of a dataset. The exit status is 0 if it can be used for training."""
    with _suspend_garbage_collection():
        from ..data.summary import summarize_data
        from ..settings.schema import Settings
        from ..settings.validation import validate_settings_strictly

    overrides = parse_settings(assignments) | ({"extra_labels": label_paths} if label_paths else {})
    summary = summarize_data(data_path, validate_settings_strictly(Settings, {"dataset": "folder"} | overrides))
    if as_json:
        print(json.dumps(summary))
    else:
        print_data_summary(summary)


def predict_labels(
    run_path: RunArgument,
    input_path: InputArgument,
    assignments: AssignmentArguments = None,
    output_path: Annotated[Path | None, Option("--out", help="The output file. Default for CSV: stdout.")] = None,
    probabilities: Annotated[bool, Option("--probabilities", help="Add a probability column for each class.")] = False,
    output_format: Annotated[
        OutputFormat | None, Option("--format", help="Default: ecotaxa if --out matches ecotaxa_*.tsv, otherwise csv.")
    ] = None,
) -> None:
    """Predict the label of each image."""
    with _suspend_garbage_collection():
        from ..inference import ecotaxa_upload, writers
        from ..inference.model import Model
        from ..settings.schema import TableSettings
        from ..settings.validation import validate_settings_strictly
        from ..text import expand_path

    keys = parse_settings(assignments)
    model = Model(run_path, keys.pop("device", "auto"))
    settings = validate_settings_strictly(TableSettings, keys)
    input_path, output_path = expand_path(input_path), output_path and expand_path(output_path)
    if output_format is None and output_path and ecotaxa_upload.ECOTAXA_NAME.fullmatch(output_path.name):
        output_format = OutputFormat.ECOTAXA
    if output_format is OutputFormat.ECOTAXA:
        if probabilities:
            raise InputError("--probabilities requires --format csv: the EcoTaxa format has no probability columns")
        output_path = output_path or Path("ecotaxa_predictions.tsv")
        counter = ecotaxa_upload.write_ecotaxa(model, input_path, output_path, settings)
    else:
        counter = writers.write_csv(model, input_path, output_path, probabilities, settings)
    print(f"{counter}. Wrote {output_path}" if output_path else counter, file=sys.stderr)


def evaluate_model(
    run_path: RunArgument, data_path: DataArgument, assignments: AssignmentArguments = None, as_json: JSONOption = False
) -> None:
    """Evaluate a model on labeled images. Uses the test split, else the validation split, else all labeled images."""
    with _suspend_garbage_collection():
        from ..inference.model import Model

    keys = parse_settings(assignments)
    metrics = Model(run_path, keys.pop("device", "auto")).evaluate(data_path, **keys)
    if as_json:
        print(json.dumps(metrics))
    else:
        print_evaluation(metrics)


def cluster_images(
    run_path: RunArgument,
    input_path: InputArgument,
    output_directory: Annotated[Path, Option("--out", help="The output directory.")],
    assignments: AssignmentArguments = None,
) -> None:
    """Write each image's cluster, class and ambiguity, and a gallery. Requires a model with overclustering heads."""
    with _suspend_garbage_collection():
        from ..inference.model import Model

    keys = parse_settings(assignments)
    print(Model(run_path, keys.pop("device", "auto")).cluster(input_path, output_directory, **keys))


def regenerate_report(
    run_path: Annotated[Path, Argument(metavar="RUN", help="The directory of a run or of a comparison.")],
) -> None:
    """Regenerate the report.html of a finished run or comparison."""
    from ..comparison.report import write_comparison
    from ..reports.run_report import write_report
    from ..runs.directory import COMPARISON, RunDirectory

    directory = RunDirectory(run_path.parent if run_path.is_file() else run_path)
    print(write_comparison(directory) if (directory / COMPARISON).exists() else write_report(directory))


def export_model(
    run_path: RunArgument, output_path: Annotated[Path, Option("--out", help="The output .onnx file.")]
) -> None:
    """Export a model to ONNX. Includes its preprocessing and class names, and verifies the outputs against torch."""
    with _suspend_garbage_collection():
        from ..inference.model import Model

    max_difference = Model(run_path).export(output_path)
    print(f"Wrote {output_path}. Its probabilities differ from torch's by at most {max_difference:.1e}")


def check_installation() -> None:
    """Check the installation. Lists the registered names and every patch of USB."""
    with _suspend_garbage_collection():
        from ..integration import diagnostics

    print(*diagnostics.describe_installation(), sep="\n")
    if errors := list(diagnostics.list_problems()):
        raise TrainingError("; ".join(errors))
