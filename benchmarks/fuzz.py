"""Passes corrupt tables, EcoTaxa exports, DCIC files and configs to their readers.

An input fails if it raises anything but `InputError`, or takes over five seconds of CPU time. The first failing input
for each exception type and source line is kept in the output directory.
"""

import io
import json
import os
import random
import signal
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from itertools import count
from pathlib import Path
from typing import Annotated
from zipfile import ZipFile

import typer
from openpyxl import Workbook

from usb_simis import InputError
from usb_simis.data.annotations import read_source
from usb_simis.inference.inputs import list_images
from usb_simis.settings.schema import Settings, TableSettings
from usb_simis.settings.yaml_files import list_presets
from usb_simis.training.launch import configure_run
from usb_simis.training.resolution import list_known_keys

IMAGES = [f"images/{index}.png" for index in range(6)]
CLASSES = ["copepod", "diatom", "egg<other"]
EDGE_CASE_TOKENS = [
    *"\"',;\t|\n\r\\/\0 \ufeff\u2028\xa0é=~%*[]{}:&!#?@`-",
    *["", "None", "null", "NA", "nan", "inf", ".inf", "-1", "0", "1", "2", "0.5", "1e400", "9" * 5000, "1e-320", "²"],
    *["True", "auto", "[]", "{}", "[[1]]", "[1, 2]", "{a: b}", "{a: [b]}", "{1: 2}", "2001-01-01", "2001-13-45", "../"],
    *[
        '"\\0"',
        '"\\ud800"',
        "\\u0000",
        "x" * 5000,
        "~nobody/x",
        "!!binary aGk=",
        "!!set {a}",
        "&a ",
        "*a",
        "<<: ",
        "? ",
    ],
    *["image", "label", "split", "annotator", "cluster", "test", "unlabeled", "validated", "[t]", "img_file_name"],
    *["is_valid", "Usage", "training_set", "suggestion", "confidence", "predicted_label", "confirmed", "#N/A", "X"],
    *["foc", "fixmatch_foc", "simis", "crest+", "timm/", "timm/resnet18@9", "folder", "cifar10", "frozen", "demo"],
]
ENCODINGS = ["utf-8"] * 12 + ["utf-8-sig", "utf-16", "utf-16-be", "cp1252", "utf-32"]
TIMEOUT_SECONDS = 5


def generate_table(
    rng: random.Random, header: str, generate_cells: Callable[[], list[object]], delimiter: str = ","
) -> str:
    """Return a table with a row of `generate_cells()` for each image. Up to two cells become edge-case tokens."""
    rows: list[list[object]] = [[*header.split()], *([image, *generate_cells()] for image in IMAGES)]
    for _ in range(rng.randrange(3)):
        cells = rng.choice(rows)
        cells[rng.randrange(len(cells))] = rng.choice(EDGE_CASE_TOKENS)
    return "".join(delimiter.join(map(str, cells)) + "\n" for cells in rows)


def generate_config(rng: random.Random) -> str:
    """Return YAML that extends a preset and assigns edge-case tokens to one or two settings."""
    keys = [*sorted(list_known_keys()), *Settings.model_fields, *["algorithm", "imb_algorithm", "extends", "net"] * 10]
    settings = {"extends": rng.choice(list(list_presets()))}
    settings |= {rng.choice(keys): rng.choice(EDGE_CASE_TOKENS) for _ in range(rng.randint(1, 2))}
    if rng.random() < 0.1:
        settings["when"] = f"{{simis_plus: {{{rng.choice([*keys, 'when'])}: {rng.choice(EDGE_CASE_TOKENS)}}}}}"
    return "".join(f"{key}: {value}\n" for key, value in settings.items())


def generate_input(rng: random.Random) -> tuple[str, str]:
    """Return a file name, and nearly valid text in the format that the name implies."""

    def sample_class() -> str:
        return rng.choice(CLASSES)

    def generate_split_table() -> str:
        return generate_table(rng, "image label split", lambda: [sample_class(), "train"], rng.choice(",;\t"))

    def generate_long_table() -> str:
        return generate_table(rng, "image annotator label", lambda: [rng.randrange(3), sample_class()])

    def generate_ecotaxa_table() -> str:
        header = "img_file_name object_id img_rank object_annotation_category object_annotation_status"
        return generate_table(rng, header, lambda: [rng.randrange(9), 0, sample_class(), "validated"], "\t")

    votes = [{"image_path": f"set/{image}", "class_label": rng.choice([*CLASSES, None])} for image in IMAGES * 2]
    generators: list[tuple[str, Callable[[], str]]] = [
        ("labels.csv", generate_split_table),
        ("labels.xlsx", lambda: generate_table(rng, "image label", lambda: [sample_class()])),
        ("long.csv", generate_long_table),
        ("wide.csv", lambda: generate_table(rng, "image ann bob cy", lambda: [sample_class(), sample_class(), ""])),
        ("counts.csv", lambda: generate_table(rng, "image a b c", lambda: [rng.randrange(9), 0, rng.randrange(3)])),
        ("ecotaxa.tsv", generate_ecotaxa_table),
        ("annotations.json", lambda: json.dumps([{"annotations": votes}])),
        *[("config.yaml", lambda: generate_config(rng))] * 2,
    ]
    file_name, generate_text = rng.choice(generators)
    return file_name, generate_text()


def mutate_text(text: str, rng: random.Random) -> str:
    """Replace, delete or duplicate up to five random substrings of `text`."""
    for _ in range(rng.choice([0, 0, 1, 1, 2, 5])):
        start = rng.randint(0, len(text))
        end = start + rng.choice([0, 0, 1, 3, 20, len(text)])
        text = text[:start] + rng.choice([rng.choice(EDGE_CASE_TOKENS), "", 2 * text[start:end]]) + text[end:]
    return text


def build_mutated_workbook(text: str, rng: random.Random) -> bytes:
    """Convert the CSV `text` to an XLSX archive, and mutate the XML of one of its members."""
    workbook, valid_archive, mutated_archive = Workbook(), io.BytesIO(), io.BytesIO()
    for line in text.splitlines():
        workbook.active.append(["".join(filter(str.isprintable, cell)) for cell in line.split(",")])
    workbook.save(valid_archive)
    with ZipFile(valid_archive) as source, ZipFile(mutated_archive, "w") as target:
        mutated_name = rng.choice([*source.namelist(), *["xl/worksheets/sheet1.xml"] * 9])
        for name in source.namelist():
            xml = source.read(name).decode()
            target.writestr(name, mutate_text(xml, rng) if name == mutated_name else xml)
    return mutated_archive.getvalue()


def write_input(rng: random.Random) -> Path:
    """Write a mutated input to the working directory, and return its path."""
    file_name, text = generate_input(rng)
    if file_name.endswith(".xlsx"):
        content = bytearray(build_mutated_workbook(text, rng))
    else:
        content = bytearray(mutate_text(text, rng).encode(rng.choice(ENCODINGS), "replace"))
    if content and rng.random() < 0.1:
        content[rng.randrange(len(content))] = rng.randrange(256)
    Path(file_name).write_bytes(content)
    return Path(file_name)


def read_input(path: Path, rng: random.Random) -> None:
    """Pass `path` to one of the readers of its format."""
    if path.suffix == ".yaml":
        configure_run(str(path), None, Path("images") if rng.random() < 0.3 else None)
    elif rng.random() < 0.2:
        list(list_images(path, TableSettings()))
    else:
        read_source(path, TableSettings(vote_agreement=rng.choice([0, 0.5, 1])))


class InputTimeout(BaseException):
    """An input exceeded `TIMEOUT_SECONDS`. It is not an `Exception`, so that no reader catches it."""


def raise_timeout(*_: object) -> None:
    raise InputTimeout


def format_error_location(error: BaseException) -> str:
    """Return the type of `error` and the innermost line of usb_simis in its traceback."""
    frame = [frame for frame in traceback.extract_tb(error.__traceback__) if "usb_simis" in frame.filename][-1]
    return f"{type(error).__name__} at {Path(frame.filename).name}:{frame.lineno}"


def main(
    output_directory: Path,
    minutes: Annotated[float, typer.Option(help="The maximum CPU time.")] = 60,
    input_count: Annotated[int | None, typer.Option("--inputs", help="The maximum number of inputs.")] = None,
    seed: int = 0,
) -> None:
    """Fuzz the readers, and keep failing inputs in OUTPUT_DIRECTORY. The exit status is 1 if any input fails."""
    (output_directory / "images").mkdir(parents=True, exist_ok=True)
    os.chdir(output_directory)
    for image in IMAGES:
        Path(image).touch()
    signal.signal(signal.SIGPROF, raise_timeout)
    outcomes, error_locations, deadline = Counter[str](), set(), time.process_time() + 60 * minutes
    for index in range(input_count) if input_count else count():
        if time.process_time() > deadline:
            break
        rng = random.Random(f"{seed} {index}")
        path = write_input(rng)
        signal.setitimer(signal.ITIMER_PROF, TIMEOUT_SECONDS)
        try:
            read_input(path, rng)
            outcomes["results"] += 1
        except InputError:
            outcomes["refusals"] += 1
        except (Exception, InputTimeout) as error:
            outcomes["faults"] += 1
            if (location := format_error_location(error)) not in error_locations:
                error_locations.add(location)
                print(f"{path.rename(f'{seed}_{index}_{path}')}: {location}: {ascii(str(error))[:200]}", flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)
    print(", ".join(f"{outcomes[outcome]:,} {outcome}" for outcome in ("results", "refusals", "faults")))
    sys.exit(bool(outcomes["faults"]))


if __name__ == "__main__":
    typer.run(main)
