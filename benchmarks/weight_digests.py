"""Records the weights of a short run of each method, to show that a change to the code leaves them bit-identical.

    python benchmarks/weight_digests.py OUTPUT_DIRECTORY [--compare EARLIER_DIRECTORY] [CASE]...

Digests depend on the CPU and on the version of torch, so compare only directories that one machine wrote.
"""

import argparse
import hashlib
import json
import sys
from pathlib import Path

import numpy as np
import timm
import torch
from PIL import Image
from safetensors.torch import load_file, save_file

import usb_simis

SETTINGS = {"img_size": 16, "num_train_iter": 9, "epoch": 3, "batch_size": 6, "num_eval_iter": 3, "num_log_iter": 3}
SETTINGS |= {"daso_num_pretrain_iter": 2, "daso_num_pl_dist_iter": 1, "cossl_warm_epoch": 1, "num_wu_iter": 2}
SETTINGS |= {"darp_warmup_epochs": 1, "crest_num_gens": 2, "p_cutoff": 0.4, "lr": 0.01}
METHODS = [
    "simis",
    "simis_la",
    "simis_plus",
    "abc_simis",
    "daso_simis",
    "cossl_simis",
    "simpro",
    "posthoc_la",
    "supervised_la",
    "fullysupervised_la",
    "foc",
    "fixmatch_foc",
    "supervised",
    "fullysupervised",
    "fixmatch",
    "flexmatch",
    "freematch",
    "softmatch",
    "adamatch",
    "uda",
    "dash",
    "defixmatch",
    "pseudolabel",
    "pimodel",
    "meanteacher",
    "vat",
    "mixmatch",
    "remixmatch",
    "comatch",
    "simmatch",
    "crmatch",
    "abc",
    "adsh",
    "cossl",
    "crest",
    "darp",
    "daso",
    "debiaspl",
    "saw",
    "tras",
]
BACKBONE = "timm/test_vit"
CASES: dict[str, dict[str, object]] = {name: {"method": name} for name in METHODS} | {
    f"{method}_over_{base}": {"method": method, "algorithm": base}
    for method in ("simis_la", "simis_plus")
    for base in ("supervised", "fixmatch_foc", "simmatch", "remixmatch")
}
for upper_bound in ("fullysupervised", "fullysupervised_la"):
    CASES[upper_bound] |= {"labeled_fraction": 0.5}  # So that there are hidden labels.
CASES["crmatch"] |= {"net": "wrn_28_2", "img_size": 32, "batch_size": 2}
CASES |= {f"{name}_pil": {"method": name, "fast": False} for name in ("simis_la", "simpro", "fixmatch_foc")}
CASES |= {
    f"{name}_{role}": {"method": name, "img_size": 32, "symmetry": "auto"} | settings
    for name in ("simis_plus", "abc", "fixmatch_foc", "foc")
    for role, settings in {
        "frozen": {"net": BACKBONE, "freeze_backbone": True},
        "ensemble": {"frozen_net": BACKBONE, "frozen_size": 32},
    }.items()
}


def write_inputs(directory: Path) -> None:
    """Write three classes of noisy colored images, and random weights for `BACKBONE`, into `directory`."""
    rng, colors = np.random.default_rng(0), np.array([[140, 110, 100], [100, 110, 140], [110, 140, 100]])
    split_sizes = {"train": (18, 8, 4), "unlabeled": (12, 12, 12), "val": (4, 4, 4), "test": (5, 5, 5)}
    for split_name, counts in split_sizes.items():
        for index, label in enumerate(np.repeat(range(3), counts)):
            path = directory / "data" / split_name / ("" if split_name == "unlabeled" else f"class_{label}")
            path.mkdir(parents=True, exist_ok=True)
            pixels = colors[label] + rng.integers(-90, 90, (16, 16, 3))
            Image.fromarray(pixels.astype(np.uint8)).save(path / f"{index}.png")
    torch.manual_seed(0)
    backbone = timm.create_model(BACKBONE.removeprefix("timm/"), img_size=32)
    save_file(backbone.state_dict(), directory / "backbone.safetensors")


def compute_digest(tensors: dict[str, torch.Tensor]) -> str:
    """Return a digest of the names and values of `tensors`."""
    content = b"".join(name.encode() + tensors[name].double().numpy().tobytes() for name in sorted(tensors))
    return hashlib.sha256(content).hexdigest()[:16]


def record_case(name: str, directory: Path) -> dict[str, str]:
    """Train the case `name` in `directory`, and return the digests of its weights, model file and predictions."""
    settings, weights = SETTINGS | CASES[name], directory / "backbone.safetensors"
    if settings.get("freeze_backbone") or settings.get("frozen_net"):
        settings["frozen_path" if settings.get("frozen_net") else "pretrain_path"] = weights
    run = usb_simis.train("scratch", data=directory / "data", out=directory / name, overwrite=True, **settings).path
    checkpoint = torch.load(run / "latest_model.pth", weights_only=True)
    return {
        "model": compute_digest(checkpoint["model"]),
        "ema_model": compute_digest(checkpoint["ema_model"]),
        "model_file": compute_digest(load_file(run / "model.safetensors")),
        "predictions": hashlib.sha256((run / "predictions.csv").read_bytes()).hexdigest()[:16],
    }


def main() -> None:
    """Record the cases on the command line, or all of them. The status is 1 if any differs from `--compare`."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output_directory", type=Path)
    parser.add_argument("cases", nargs="*", default=list(CASES))
    parser.add_argument("--compare", type=Path)
    arguments = parser.parse_intermixed_args()
    torch.set_num_threads(1)
    directory, digests = arguments.output_directory.absolute(), {}
    write_inputs(directory)
    expected = json.loads((arguments.compare / "digests.json").read_text()) if arguments.compare else {}
    differences = []
    for name in arguments.cases:
        digests[name] = record_case(name, directory)
        changed = [key for key, digest in expected.get(name, {}).items() if digests[name][key] != digest]
        differences += changed
        print(name, f"differs in {', '.join(changed)}" if changed else digests[name]["model"], flush=True)
        (directory / "digests.json").write_text(json.dumps(digests, indent=1))
    sys.exit(bool(differences))


if __name__ == "__main__":
    main()
