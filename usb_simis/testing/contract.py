"""The contract that every method must meet, as pytest tests."""

import json
import shutil
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pytest
import torch

from ..api import Model, load, train
from ..data import Part, Source
from ..errors import TrainingError
from ..registry import DATASETS
from ..settings.yaml_files import SettingsDict
from .toy_runs import CLASSES, CONVERGING_RUN, SHORT_RUN, generate_images, run_before_step, stop_at_step, write_dataset


def _read_checkpoint(run: Path) -> dict[str, Any]:
    return dict(torch.load(run / "latest_model.pth", weights_only=False))


def _read_evaluations(run: Path) -> list[dict[str, float]]:
    """Return the rows of metrics.jsonl, except those of steps, which are also logged by elapsed time."""
    return [row for row in map(json.loads, (run / "metrics.jsonl").read_text().splitlines()) if "lr" not in row]


def _assert_equal_weights(actual: Path, expected: Path) -> None:
    for key in ("model", "ema_model"):
        torch.testing.assert_close(_read_checkpoint(actual)[key], _read_checkpoint(expected)[key], rtol=0, atol=0)


class MethodContract:
    """Derive a test class from this one, and set `method` to the name that `--method` takes.

    `settings` apply to each of its runs, which take at most 60 steps in 3 epochs on a dataset of three classes.
    """

    method: str
    settings: ClassVar[dict[str, object]] = {}

    @pytest.fixture(autouse=True)
    def _write_dataset(self, tmp_path: Path) -> None:
        self.directory, self.data = tmp_path, write_dataset(tmp_path / "data")

    def _train_run(self, name: str, **overrides: object) -> Model:
        values: SettingsDict = {"data": self.data, "method": self.method, **SHORT_RUN, **self.settings, **overrides}
        return train("scratch", out=self.directory / name, **values)

    def test_model_file_gives_the_logged_score(self) -> None:
        """The method learns, and its model file alone predicts what the run reported."""
        run = self._train_run("run", **CONVERGING_RUN)
        results, logged = run.results, [row for row in _read_evaluations(run.path) if "eval/balanced_acc" in row]
        assert (results["method"], results["steps"], results["classes"]) == (self.method, 60, CLASSES)
        assert results["test"]["balanced_accuracy"] == logged[-1]["eval/balanced_acc"] > 0.9
        model = load(shutil.copy(run.path / "model.safetensors", self.directory))
        assert model.evaluate(self.data) == {"split": "test", **results["test"]}
        predictions = model.predict(self.data / "test", probabilities=True)
        true_probabilities = [(p.probabilities or {})[p.image.partition("/")[0]] for p in predictions]
        assert -np.log(true_probabilities).mean() == pytest.approx(logged[-1]["eval/loss"], rel=1e-3, abs=1e-4)

    def test_trainer_converges(self) -> None:
        """The method learns under USB's `Trainer`, on loaders that USB makes."""
        self.fit_with_trainer()

    def fit_with_trainer(self) -> object:
        """Train with `Trainer`, check the accuracy, and return the labeled set as training has left it."""
        import semilearn

        from ..training.merging import select_method

        values = {"dataset": "folder", "data_dir": str(self.data), "save_dir": str(self.directory)}
        config = semilearn.get_config(select_method(self.method, {}) | values | CONVERGING_RUN | self.settings)
        algorithm = semilearn.get_algorithm(config, semilearn.get_net_builder(config.net, False), None, None)
        datasets = semilearn.get_dataset(config, config.algorithm, "folder", config.num_labels, 3, config.data_dir)
        build_loader = partial(semilearn.get_data_loader, config, batch_size=12, num_workers=0)
        test_loader = build_loader(datasets["eval"], data_sampler=None, drop_last=False)
        trainer = semilearn.Trainer(config, algorithm)
        trainer.fit(build_loader(datasets["train_lb"]), build_loader(datasets["train_ulb"]), test_loader)
        assert trainer.evaluate(test_loader, use_ema_model=True)["acc"] > 0.9
        return datasets["train_lb"]

    def test_training_ignores_hidden_and_test_labels(self, monkeypatch: pytest.MonkeyPatch) -> None:
        """Shuffling the labels of the unlabeled and the test images changes no weight."""
        labeled, *others = (
            Part(*generate_images(counts, seed)) for seed, counts in enumerate([(18, 6, 3), (9, 9, 9), (4, 4, 4)])
        )
        shuffled = [Part(part.images, np.random.default_rng(0).permutation(np.asarray(part.labels))) for part in others]
        runs = []
        for name, (unlabeled, test) in {"true": others, "shuffled": shuffled}.items():
            source = Source(CLASSES, labeled, unlabeled, test=test)
            monkeypatch.setitem(DATASETS, name, lambda _, source=source: source)
            runs.append(self._train_run(name, data=None, dataset=name))
        assert _read_evaluations(runs[0].path) != _read_evaluations(runs[1].path)
        _assert_equal_weights(runs[0].path, runs[1].path)
        assert runs[0].results["model_step"] == runs[1].results["model_step"] == 6

    @pytest.mark.parametrize("step", [4, 6], ids=["between epochs", "within an epoch"])
    def test_resumed_run_equals_uninterrupted_run(self, step: int) -> None:
        """A run that is resumed from its checkpoint at `step` has exactly the same weights and metrics."""
        expected = self._train_run("uninterrupted", num_train_iter=12).path
        with stop_at_step(step + 1), pytest.raises(TrainingError, match="stopped by the test"):
            self._train_run("resumed", num_train_iter=12)
        actual = train(out=self.directory / "resumed", resume=True).path
        assert f"Resumed at step {step}" in (actual / "log.txt").read_text()
        _assert_equal_weights(actual, expected)
        assert _read_evaluations(actual) == _read_evaluations(expected)

    def test_saved_settings_reproduce_the_run(self) -> None:
        """config.yaml trains the same weights again, and the split is the one that FixMatch gets."""
        first = self._train_run("first", labeled_fraction=0.5).path
        _assert_equal_weights(train(first / "config.yaml", out=self.directory / "second").path, first)
        fixmatch = self._train_run("fixmatch", method="fixmatch", labeled_fraction=0.5).path
        assert (first / "split.json").read_text() == (fixmatch / "split.json").read_text()

    def test_nan_loss_keeps_the_last_checkpoint(self) -> None:
        """A diverged run stops with an error, and does not overwrite its last finite checkpoint."""
        with (
            run_before_step(3, lambda algorithm: next(algorithm.model.parameters()).data.fill_(torch.nan)),
            pytest.raises(TrainingError, match="NaN or infinite at step 4"),
        ):
            self._train_run("run")
        checkpoint = _read_checkpoint(self.directory / "run")
        assert checkpoint["it"] == 2
        assert all(weight.isfinite().all() for weight in checkpoint["model"].values())
