"""The Python API. USB is imported only to train."""

import os
from collections.abc import Iterable
from pathlib import Path

from .inference.model import ImageLike, Model, PathLike
from .runs.csv_io import Prediction
from .settings.schema import DeviceName

__all__ = ["Model", "Prediction", "load", "predict", "train"]


def train(
    config: PathLike | None = None,
    *,
    data: PathLike | None = None,
    method: str | None = None,
    out: PathLike | None = None,
    from_run: PathLike | None = None,
    **keys: object,
) -> Model:
    """Train a model as `usb-simis train` does, and return it.

    Args:
        config: A preset or a YAML file.
        data: A directory of images, or a table.
        method: The name of an `algorithm` or an `imb_algorithm`. The default is `simis_plus`.
        out: The run directory.
        from_run: An earlier run, whose data, settings and label tables are the starting point.
        keys: Any setting, such as `resume=True`.

    Raises:
        InputError: A setting or the data is invalid.
        TrainingError: The run started, and could not finish.
    """
    from .runs.directory import get_run_directory
    from .training.launch import configure_run, run_training

    keys = {key: os.fspath(value) if isinstance(value, os.PathLike) else value for key, value in keys.items()}
    data_path, out_path, run_path = (None if path is None else Path(path) for path in (data, out, from_run))
    config_name = None if config is None else os.fspath(config)
    run_config = configure_run(config_name, keys, data_path, method, out_path, from_run=run_path)
    run_training(run_config)
    return Model(get_run_directory(run_config.settings).path, run_config.settings.device)


def load(run: PathLike, device: DeviceName = "auto") -> Model:
    """Return the model of `run`, a run directory or a model file, on `device`.

    Raises InputError if the file is missing or corrupt, or if the device is unusable.
    """
    model = Model(run, device)
    model.network  # noqa: B018 (a missing or corrupt file is reported now)
    return model


def predict(
    run: PathLike, images: ImageLike | Iterable[ImageLike], probabilities: bool = False, device: DeviceName = "auto"
) -> list[Prediction]:
    """Return `load(run, device).predict(images, probabilities)`."""
    return load(run, device).predict(images, probabilities)
