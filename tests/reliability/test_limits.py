"""Input that exceeds each limit, in a subprocess with a memory limit and a timeout."""

import json
import os
import struct
import zlib
from pathlib import Path
from zipfile import ZIP_DEFLATED, ZipFile

from PIL import Image
from support import run_python

from usb_simis import limits
from usb_simis.testing.toy_runs import write_dataset

# Runs each argument as a command with 1 GiB of additional memory and a 30 s timeout. Prints (status, output) pairs.
RESOURCE_LIMITED_SCRIPT = """
import json, resource, signal, sys
from support import run_command
import usb_simis.training.launch
used_bytes = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used_bytes + 2**30,) * 2)
results = []
for command in sys.argv[1:]:
    signal.alarm(30)
    result = run_command(*command.split())
    results.append((result.status, result.stdout + result.stderr))
print(json.dumps(results))
"""


def write_png_with_declared_size(path, width, height):
    """Write an 8x8 PNG whose header declares `width` and `height`."""
    Image.new("L", (8, 8)).save(path)
    content = bytearray(path.read_bytes())
    content[16:24] = struct.pack(">II", width, height)
    content[29:33] = struct.pack(">I", zlib.crc32(content[12:29]))
    path.write_bytes(content)


def write_sparse_file(path, size):
    Path(path).touch()
    os.truncate(path, size)


def test_input_over_each_limit_is_rejected_within_bounded_memory(tmp_path):
    for name, write_image in {
        "many_pixels": lambda path: write_png_with_declared_size(path, 12_000, 10_001),
        "pixel_bomb": lambda path: write_png_with_declared_size(path, 10**5, 10**5),
        "many_bytes": lambda path: write_sparse_file(path, limits.MAX_IMAGE_BYTES + 1),
    }.items():
        write_image(write_dataset(tmp_path / name) / "unlabeled/oversized.png")
    image = "many_pixels/unlabeled/000.png"
    nested_aliases = "".join(f"k{level + 1}: &k{level + 1} {{<<: [{f'*k{level}, ' * 9}]}}\n" for level in range(12))
    file_contents = {
        "rows.csv": "image,label\n" + "a,b\n" * (limits.MAX_ROWS + 100),
        "columns.csv": "image" + ",c" * limits.MAX_COLUMNS,
        "cell.csv": f"image,label\n{image},{'x' * (limits.MAX_CELL_LENGTH + 1)}\n",
        "long_cell.csv": f"image,label\n{image},{'x' * 10**7}\n",
        "classes.csv": "image,label\n" + "".join(f"{image},c{index}\n" for index in range(limits.MAX_CLASSES + 1)),
        "annotations.json": "[" * 10**6,
        "deep.yaml": "a: " + "[" * 10**5,
        "aliases.yaml": "k0: &k0 {a: 1}\n" + nested_aliases,
        "cycle.yaml": "merge_classes: &a {b: *a}",
        "long.yaml": "#" * (limits.MAX_YAML_BYTES + 1),
        **{f"{depth}.yaml": f"extends: {depth + 1}.yaml" for depth in range(limits.MAX_EXTENDS_DEPTH + 2)},
    }
    for name, text in file_contents.items():
        Path(name).write_text(text)
    write_sparse_file("many_bytes.csv", limits.MAX_TABLE_BYTES + 1)
    with (
        ZipFile("zip_bomb.xlsx", "w", ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("sheet.xml", "w") as member,
    ):
        for _ in range(limits.MAX_TABLE_BYTES // 10**7 + 1):
            member.write(bytes(10**7))

    expected = {
        "check many_pixels": (0, "oversized.png: unreadable: it has more than the limit of 120,000,000 pixels"),
        "check pixel_bomb": (0, "limit of 120,000,000 pixels"),
        "check many_bytes": (0, "limit of 1,000,000,000 bytes"),
        "check rows.csv": (2, "limit of 5,000,000 rows"),
        "check columns.csv": (2, "limit of 16,384 columns"),
        "check cell.csv": (2, "near row 2: a cell has more than the limit of 100,000 characters"),
        "check long_cell.csv": (2, "limit of 100,000 characters"),
        "check classes.csv": (2, "has 10,001 classes"),
        "check many_bytes.csv": (2, "the limit is 500,000,000"),
        "check zip_bomb.xlsx": (2, "the limit is 500,000,000"),
        "check annotations.json": (2, "not in DCIC's format"),
        "train deep.yaml": (2, "limit of 20 levels"),
        "train aliases.yaml": (2, "limit of 100,000 values"),
        "train cycle.yaml": (2, "limit of 100,000 values"),
        "train long.yaml": (2, "the limit is 1,000,000"),
        "train 0.yaml": (2, "limit of 20 files"),
        "train demo img_size=100000": (2, "less than or equal to 2048"),
    }
    results = json.loads(run_python("-c", RESOURCE_LIMITED_SCRIPT, *expected).stdout)
    for (command, (expected_status, message)), (status, output) in zip(expected.items(), results, strict=True):
        assert (status, message in output) == (expected_status, True), f"{command}: {output[:500]}"
