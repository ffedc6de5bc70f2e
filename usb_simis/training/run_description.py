"""What a managed run writes and logs at its start."""

from collections.abc import Iterator
from pathlib import Path

from ..data.source import describe_issues
from ..functional.class_counts import compute_imbalance_ratio
from ..runs.directory import CONFIG, METRICS, REQUEST, SPLIT
from ..settings.traits import SUPERVISED_FALLBACKS, get_base_algorithm_name, get_method_name
from ..settings.yaml_files import SettingsDict, dump_yaml
from .base import ManagedAlgorithm


def write_run_description(
    algorithm: ManagedAlgorithm, fingerprints: dict[str, str], request: SettingsDict | None
) -> None:
    """On rank 0, write the split of `algorithm` with its `fingerprints`, its settings and any `request`."""
    if not algorithm.distributed_context.is_main_process:
        return
    data, split, directory = algorithm.run_data, algorithm.run_data.split, algorithm.run_directory
    content: dict[str, object] = {"classes": data.classes, "labeled_counts": algorithm.labeled_counts}
    content |= data.items_by_split
    for key, is_skipped in (("skipped", True), ("conflicts", False)):
        issues = (issue for issue in (split.problems if split else []) if issue.skipped is is_skipped)
        content[key] = [{"path": issue.path, "problem": issue.problem} for issue in issues]
    content |= {"notes": _list_notes(algorithm), "fingerprints": fingerprints}
    if split:
        content["provenance"] = [split.provenance[index] for index in split.labeled]
    directory.write_json(SPLIT, content)
    directory.write_text(CONFIG, dump_yaml(algorithm.saved_settings), is_editable=True)
    if request is not None:
        directory.write_json(REQUEST, request | {"directory": directory.path.resolve()})
    (directory / METRICS).touch()  # Before split.json, it would mark a run that cannot resume.


def _list_notes(algorithm: ManagedAlgorithm) -> list[str]:
    settings, split, frozen = algorithm.run_settings, algorithm.run_data.split, algorithm.run_data.frozen
    notes = list(split.notes) if split else []
    if frozen:
        reasons = f", because {'; '.join(frozen.symmetry_result.reasons)}" if frozen.symmetry_result.reasons else ""
        notes += [
            *frozen.notes,
            f"Flips and rotations that keep an image's class: symmetry={settings.symmetry}{reasons}",
        ]
    if settings.frozen_net:
        notes.append(
            f"The frozen {settings.frozen_net}, at {settings.frozen_size} pixels, "
            f"has a weight of {settings.frozen_weight:.0%}"
        )
    return notes


def describe_run(algorithm: ManagedAlgorithm, loaded_from: Path | None, fallback_reason: str) -> Iterator[str]:
    """Yield the first lines of the log of `algorithm`.

    `loaded_from` is the resumed checkpoint, if any, and `fallback_reason` says why it is not the latest one.
    """
    settings, data, counts = algorithm.run_settings, algorithm.run_data, algorithm.labeled_counts
    yield from describe_issues(data.split.problems if data.split else [])
    yield from _list_notes(algorithm)
    if not data.has_unlabeled_items and get_base_algorithm_name(settings.algorithm) == SUPERVISED_FALLBACKS[False]:
        training = f"supervised training with logit adjustment ({settings.algorithm})"
        yield f"There are no unlabeled images, so this is {training}"
    method = get_method_name(algorithm.saved_settings) + (
        f" over {settings.algorithm}" if settings.imb_algorithm else ""
    )
    yield f"Training {method} with {settings.net} on {algorithm.get_device()}, into {algorithm.run_directory.path}"
    yield (
        f"{len(counts)} classes; {sum(counts)} labeled items, imbalance ratio {compute_imbalance_ratio(counts):.1f}; "
        f"{algorithm.args.ulb_dest_len} in the unlabeled set"
    )
    if fallback_reason:
        yield f"Falling back to an earlier checkpoint, because {fallback_reason}"
    if loaded_from:
        yield f"Resumed at step {algorithm.it} from {loaded_from}"
    elif algorithm.args.resume:
        yield "There is no checkpoint to resume, so the run starts at step 0"
