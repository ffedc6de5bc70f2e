"""Resolves and validates the settings and data of one run."""

import contextlib
import json
import sys
from pathlib import Path

from ..data.splitting import CHECK_SIZE
from ..errors import InputError
from ..registry import DATASETS
from ..runs.directory import RunDirectory
from ..settings.yaml_files import SettingsDict
from ..training.data.builder import load_data
from ..training.data.sources import SourceReader
from ..training.fingerprints import compute_fingerprints, describe_changed_data, describe_changed_settings
from ..training.launch import configure_run

# These keys may differ between the invocations of one comparison.
_MUTABLE_KEYS = {"save_dir", "num_workers", "cuda_graph"}
_NO_BACKBONE_SETTINGS = {"freeze_backbone": False, "frozen_net": None, "img_size": CHECK_SIZE, "symmetry": "none"}


class RunConfiguration:
    """The settings that `train` resolves for these arguments. Construction validates them and writes nothing.

    `config`, `overrides`, `data_path` and `method` are the arguments of `train`. `source_reader` is shared by all runs.

    Attributes:
        directory: The run directory.
        run_settings: The resolved common settings.
        settings: The resolved settings, as comparison.json stores them.
        step_count: The number of training steps, over all of CReST's generations.
        data_source: The dataset's name and path.
    """

    def __init__(
        self,
        config: str | None,
        overrides: SettingsDict,
        data_path: Path | None,
        method: str,
        directory: RunDirectory,
        source_reader: SourceReader,
    ) -> None:
        # With `overwrite`, an existing run in `directory` is not an error. The `train` process resumes it.
        overrides = overrides | {"overwrite": True}
        self._config = configure_run(
            config, overrides, data_path, method, directory.path, source_reader=source_reader, continues_run=True
        )
        settings = self._config.settings
        self.directory, self.run_settings = directory, settings
        self.settings: SettingsDict = json.loads(json.dumps(self._config.saved_settings))
        self.step_count: int = settings.num_train_iter * self.settings.get("crest_num_gens", 1)
        self.data_source: tuple[str, str] = settings.dataset, settings.data_dir

    def validate_existing_run(self, previous_settings: SettingsDict | None) -> None:
        """Raise `InputError` if `directory` contains a run that this comparison did not start with `settings`.

        `previous_settings` is the run's entry in comparison.json, or None if it has none.
        """
        if not self.directory.contains_run():
            return
        path = self.directory.path
        if previous_settings is None:
            raise InputError(f"{path} contains a run that compare did not start. Choose another --out")
        if changes := describe_changed_settings(previous_settings, self.settings, _MUTABLE_KEYS):
            raise InputError(f"{path} contains a run with different settings: {changes}. Choose another --out")

    def validate_data(self, *, is_finished: bool, runs_backbone: bool) -> None:
        """Load the data, which also fills the caches, and raise `InputError` if it cannot be used in a comparison.

        Args:
            is_finished: Whether `directory` contains a finished run, whose data must not have changed.
            runs_backbone: Whether a frozen backbone may run in this process. False on a cluster's login node.
        """
        settings = self._config.settings
        if not runs_backbone and (settings.freeze_backbone or settings.frozen_net):
            if settings.dataset not in DATASETS:
                return
            settings = settings.model_copy(update=_NO_BACKBONE_SETTINGS)
        with contextlib.redirect_stdout(sys.stderr):
            data = load_data(settings, self._config.source_reader)
        if data is None:
            return
        if data.datasets["eval"] is None:
            raise InputError("compare requires test or validation images, and the data has neither")
        if is_finished:
            saved_fingerprints = self.directory.read_split()["fingerprints"]
            if changes := describe_changed_data(saved_fingerprints, compute_fingerprints(data), data, self.directory):
                raise InputError(f"since {self.directory.path} was trained, {changes}. Choose another --out")
