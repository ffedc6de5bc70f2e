"""Plugin loading, and registration of nets and datasets."""

from importlib import metadata
from pathlib import Path

import pytest
from support import get_training_error

from usb_simis import InputError, register_dataset, register_net, registry
from usb_simis.data import Part, Source
from usb_simis.testing.toy_runs import CLASSES, generate_images


def test_import_plugins_continues_after_a_failing_plugin(monkeypatch):
    Path("failing_plugin.py").write_text("1 / 0")
    entry_points = [metadata.EntryPoint(name, name, "usb_simis.plugins") for name in ("failing_plugin", "json")]
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.setattr(metadata, "entry_points", lambda group: entry_points)
    with pytest.warns(UserWarning, match="failing_plugin.*ZeroDivisionError"):
        assert list(registry.import_plugins()) == ["failing_plugin", "json"]


def test_register_accepts_a_duplicate_name_only_from_the_same_module(monkeypatch):
    monkeypatch.setattr(registry, "NETS", dict(registry.NETS))
    monkeypatch.setattr(registry, "DATASETS", dict(registry.DATASETS))
    for _ in range(2):
        register_net("custom")(lambda num_classes: None)
    for register, name in ((register_net, "custom"), (register_net, "small_cnn"), (register_dataset, "folder")):
        with pytest.raises(InputError, match=f"'{name}' is already registered"):
            register(name)(metadata.version)


def test_registered_dataset_with_wrong_kinds_length_is_rejected(monkeypatch):
    source = Source(CLASSES, Part(*generate_images((3, 3, 3))), test=Part(*generate_images((1, 1, 1), 1), kinds=["a"]))
    monkeypatch.setitem(registry.DATASETS, "short_kinds", lambda _: source)
    assert "test part has 1 kinds for 3 images" in get_training_error(None, dataset="short_kinds")
