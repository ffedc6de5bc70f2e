from pathlib import Path

import pytest

from usb_simis import InputError
from usb_simis.settings.yaml_files import merge_settings, parse_assignments, read_settings_sources, read_yaml


def write_config(text, name="run.yaml", encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return Path(name)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_read_yaml_detects_the_encoding(encoding):
    path = write_config("# Cladocères\r\nlr: 5e-4\r\ndata_dir: données\r\n", encoding=encoding)
    assert read_yaml(path) == {"lr": 0.0005, "data_dir": "données"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("lr: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("lr: 1\nlr: 2", "duplicate key"),
        ("a scalar", "key: value"),
        ("extends: run.yaml", "extends itself"),
        ("extends: missing.yaml", "missing.yaml"),
    ],
)
def test_invalid_file_raises_input_error(text, message):
    with pytest.raises(InputError, match=message):
        read_settings_sources(write_config(text))


def test_file_overrides_its_parent_and_when_sections_use_the_final_method():
    write_config("lr: 1\nT: 1\nuratio: 2\ngpu: 0\nwhen:\n  remixmatch: {uratio: 1, T: 2}\n  uda: {lr: 9}", "base.yaml")
    sources = read_settings_sources(write_config("extends: base.yaml\nT: 3\ngpu: None"))
    expected = {"lr": 1, "T": 3, "uratio": 1, "gpu": None, "algorithm": "remixmatch"}
    assert merge_settings([*sources, {"algorithm": "remixmatch"}]) == expected


def test_parse_assignments_keeps_scalars_as_strings():
    assert parse_assignments(["save_name=007", "fractions=[1, 2]"]) == {"save_name": "007", "fractions": [1, 2]}


def test_when_sections_apply_to_the_default_algorithm_and_to_the_base_of_a_foc_algorithm():
    source = {"lr": 1, "when": {"fixmatch": {"lr": 2}}}
    assert merge_settings([source])["lr"] == merge_settings([source, {"algorithm": "fixmatch_foc"}])["lr"] == 2


def test_invalid_when_section_is_shown_in_the_error():
    with pytest.raises(InputError, match=r"when is \{'uda': 3\}"):
        merge_settings([{"when": {"uda": 3}}])
