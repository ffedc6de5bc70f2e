"""`Model`, the Python interface to a trained model."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sized
from functools import cached_property
from pathlib import Path

import numpy as np
from PIL import Image

from ..data.source import ImageLike
from ..errors import InputError
from ..nets.acceleration import accelerate_net
from ..nets.devices import has_bfloat16, select_device
from ..runs.csv_io import Prediction
from ..runs.directory import REPORT, RESULTS, RunDirectory, find_run_directory
from ..runs.schemas import RunResults
from ..settings.schema import DeviceName, DeviceSettings, TableSettings
from ..settings.validation import validate_settings_strictly
from ..text import expand_path
from ..threads import adapt_spin_waiting
from .clustering import write_clusters
from .evaluation import EvaluationResult, evaluate_network
from .inputs import DataFrame, is_data_frame, list_images, select_image_column
from .network import Network
from .onnx_export import export_onnx
from .prediction import stream_predictions, track_progress

__all__ = ["ImageLike", "Model", "PathLike"]

PathLike = str | os.PathLike[str]


class Model:
    """The trained model at `run`, which is a run directory or a model file. `path` is its absolute path.

    It runs on `device`. The weights are read when they are first needed, which raises `InputError` if the file is
    missing or corrupt, if the model was not trained on image files, or if the device is unusable.
    """

    def __init__(self, run: PathLike, device: DeviceName = "auto") -> None:
        self.path = expand_path(run).absolute()
        self.device = validate_settings_strictly(DeviceSettings, {"device": device}).device

    def __repr__(self) -> str:
        return f"Model({str(self.path)!r})"

    def __reduce__(self) -> tuple[type[Model], tuple[Path, DeviceName]]:
        """Pickle the arguments, and not the weights."""
        return type(self), (self.path, self.device)

    @property
    def classes(self) -> list[str]:
        """The class names."""
        return self.network.metadata.classes

    @property
    def results(self) -> RunResults:
        """The content of the run's results.json. Raises `InputError` for a model file outside its run directory."""
        return self._require_run_directory(RESULTS).read_results()

    @property
    def report(self) -> Path:
        """The path of the run's report.html. Raises `InputError` for a model file outside its run directory."""
        return self._require_run_directory(REPORT) / REPORT

    def _require_run_directory(self, file_name: str) -> RunDirectory:
        directory = find_run_directory(self.path)
        if directory is None or not (self.path.is_dir() or (directory / file_name).exists()):
            raise InputError(f"{self.path} is a model file outside its run directory, so it has no {file_name}")
        return directory

    @cached_property
    def network(self) -> Network:
        """The model as a torch module, on its device."""
        adapt_spin_waiting()
        device = select_device(self.device)
        network = Network(self.path).to(device)
        accelerate_net(network.predictor.net, None)
        if network.frozen and has_bfloat16(device):
            network.frozen.backbone.to(network.frozen.training_dtype)
        return network

    def predict(
        self,
        images: ImageLike | Iterable[ImageLike] | DataFrame,
        probabilities: bool = False,
        image_column: str | None = None,
    ) -> list[Prediction]:
        """Predict the class of each image.

        Args:
            images: The path of a directory or a table, a pandas or polars data frame, one image, or an iterable of
                images. An image is a path, a PIL image or a `uint8` array.
            probabilities: Whether each prediction includes the probability of every class.
            image_column: The column of images in a table or a data frame. By default it is detected from its name.

        Returns:
            One prediction for each image, in order. An image that cannot be read has an `error`. An image in memory
            is named by its index.

        Raises:
            InputError: If `images` is a mapping or a path with no images, or its column of images is not found.
        """
        if isinstance(images, str | os.PathLike):
            files = list_images(Path(images), TableSettings(image_column=image_column))
            return list(track_progress(self.stream(files, probabilities)))
        if is_data_frame(images):
            images = select_image_column(images, image_column)
        elif isinstance(images, Mapping):
            raise InputError("predict takes a list of images. For names and images, call stream(images.items())")
        elif isinstance(images, Image.Image) or (isinstance(images, np.ndarray) and _is_single_image(images.shape)):
            images = [images]
        items = (
            (os.fspath(image) if isinstance(image, str | os.PathLike) else str(index), image)
            for index, image in enumerate(images)
        )
        total = len(images) if isinstance(images, Sized) else None
        return list(track_progress(self.stream(items, probabilities), total))

    def stream(self, items: Iterable[tuple[str, ImageLike]], probabilities: bool = False) -> Iterator[Prediction]:
        """Predict lazily, with only a few batches of images in memory.

        Args:
            items: (name, image) pairs. The iterable may be infinite.
            probabilities: Whether each prediction includes the probability of every class.

        Returns:
            An iterator of one prediction for each pair, in order. An image that cannot be read has an `error`.

        Raises:
            InputError: If the model cannot be loaded.
        """
        return stream_predictions(self.network, items, probabilities)

    def evaluate(self, data: PathLike, **keys: object) -> EvaluationResult:
        """Score the model on the test images of `data`, or else its validation images, or else its labeled images.

        Images that the model was trained on are excluded.

        Args:
            data: A directory or a table of labeled images.
            **keys: Table settings, such as `label_column`.

        Returns:
            The metrics, with the keys that they have in results.json. `split` is the split that was scored, and
            `excluded_training_images` is the number of excluded images, if there are any.

        Raises:
            InputError: If a setting is invalid, no image can be scored, or `data` has a class that the model lacks.
        """
        return evaluate_network(self.network, self.path, data, validate_settings_strictly(TableSettings, keys))

    def cluster(self, images: PathLike, out: PathLike, **keys: object) -> Path:
        """Write each image's cluster, class and ambiguity, and a gallery of the clusters.

        Args:
            images: A directory, a table or one image.
            out: The directory to write.
            **keys: Table settings, such as `image_column`.

        Returns:
            The path of the gallery's page.

        Raises:
            InputError: If a setting is invalid, the model has no overclustering heads, no image can be read, or a
                file in `out` that a user has created or edited would be overwritten.
        """
        settings = validate_settings_strictly(TableSettings, keys)
        return write_clusters(self.network, expand_path(images), expand_path(out), settings)

    def export(self, out: PathLike) -> float:
        """Write the model as an ONNX file, with its normalization and class names.

        Args:
            out: The path of the file, which must end in .onnx.

        Returns:
            The largest difference between the probabilities of onnxruntime and of torch on a test batch.

        Raises:
            InputError: If `out` cannot be written, the weights exceed 2 GB, or the `onnx` extra is not installed.
            TrainingError: If the difference exceeds 0.002. No file is written then.
        """
        # `self.network` may be on a GPU or in bfloat16.
        return export_onnx(Network(self.path), expand_path(out))


def _is_single_image(shape: tuple[int, ...]) -> bool:
    """Return whether an array of `shape` is one grayscale, RGB or RGBA image, and not a batch."""
    return len(shape) == 2 or (len(shape) == 3 and shape[2] in (3, 4))
