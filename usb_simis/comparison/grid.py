"""The grid of a comparison: the Cartesian product of its methods, seeds and swept settings."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from itertools import product
from math import prod
from urllib.parse import quote

from ..errors import InputError

CONFIG_KEY = "config"
# The settings that `compare` assigns to each run, and the option that determines each.
_OPTION_BY_RESERVED_KEY = {"seed": "--seeds", "imb_algorithm": "--methods"}
_OPTION_BY_RESERVED_KEY |= dict.fromkeys(("save_dir", "save_name", "resume", "overwrite", "load_path"), "--out")
_COMMA_OUTSIDE_BRACKETS = re.compile(r",(?![^\[{]*[\]}])")
_MAX_RUN_COUNT = 10_000


@dataclass(frozen=True)
class Case:
    """One combination of `method`, `seed` and `grid_point`.

    `grid_point` maps each sweep's name to its value. A name is a comma-separated list of keys that all take that value.
    """

    method: str
    seed: int
    grid_point: dict[str, str]

    @property
    def name(self) -> str:
        """The name of the run directory."""
        assignments = [f"{sweep.split(',')[0]}={value}" for sweep, value in self.grid_point.items()]
        return quote("_".join([self.method, *assignments, f"seed{self.seed}"]), safe="=+,")

    @property
    def config(self) -> str | None:
        """The YAML file or preset, or None if `config` is not swept."""
        return self.grid_point.get(CONFIG_KEY)

    @property
    def assignments(self) -> list[str]:
        """The KEY=VALUE arguments of the swept settings and the seed."""
        settings = {key: value for sweep, value in self.grid_point.items() for key in sweep.split(",")}
        return [*(f"{key}={value}" for key, value in settings.items() if key != CONFIG_KEY), f"seed={self.seed}"]


def list_cases(methods: str, seeds: str, sweeps: Sequence[str], assigned_keys: Collection[str]) -> list[Case]:
    """Return the cases for the command's `methods`, `seeds` and `sweeps`, or raise `InputError`.

    `assigned_keys` are set for every run, and so cannot be swept. The seed varies slowest and the method fastest, so
    that the finished runs of an interrupted comparison can be paired.
    """
    seed_values, values_by_sweep = _parse_seeds(seeds), _parse_sweeps(sweeps, assigned_keys)
    method_names = _split_values("--methods", methods)
    run_count = len(seed_values) * len(method_names) * prod(map(len, values_by_sweep.values()))
    if run_count > _MAX_RUN_COUNT:
        raise InputError(f"--methods, --seeds and --sweep define {run_count:,} runs; the maximum is {_MAX_RUN_COUNT:,}")
    return [
        Case(method, seed, dict(zip(values_by_sweep, values, strict=True)))
        for seed, values, method in product(seed_values, product(*values_by_sweep.values()), method_names)
    ]


def _split_values(option: str, text: str) -> list[str]:
    """Split `text`, the argument of `option`, at each comma that is not inside a YAML list or mapping."""
    values = [value.strip() for value in _COMMA_OUTSIDE_BRACKETS.split(text)]
    if not all(values) or len(set(values)) < len(values):
        raise InputError(f"{option} requires distinct, non-empty, comma-separated values, got '{text}'")
    return values


def _parse_seeds(text: str) -> list[int]:
    seeds = _split_values("--seeds", text)
    if not all(seed.isdecimal() and str(int(seed)) == seed for seed in seeds):
        raise InputError(f"--seeds requires non-negative integers, such as 0,1,2, got '{text}'")
    return list(map(int, seeds))


def _parse_sweeps(sweeps: Sequence[str], assigned_keys: Collection[str]) -> dict[str, list[str]]:
    """Map the name of each of `sweeps` to its values. Reject a key that is reserved or that is set twice."""
    values_by_sweep, used_keys = {}, set(assigned_keys)
    for sweep in sweeps:
        name, separator, text = sweep.partition("=")
        if not separator:
            raise InputError(f"--sweep requires the form KEY=A,B, got '{sweep}'")
        swept_keys = _split_values("--sweep", name)
        if duplicate_keys := used_keys.intersection(swept_keys):
            raise InputError(f"{min(duplicate_keys)} is swept, and is also set by KEY=VALUE or by another --sweep")
        used_keys.update(swept_keys)
        values_by_sweep[",".join(swept_keys)] = _split_values(f"--sweep {name}", text)
    if reserved_keys := used_keys & _OPTION_BY_RESERVED_KEY.keys():
        key = min(reserved_keys)
        raise InputError(f"{key} cannot be set or swept: compare derives it from {_OPTION_BY_RESERVED_KEY[key]}")
    return values_by_sweep
