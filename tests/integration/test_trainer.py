"""USB's Trainer with custom datasets, loaders, nets and algorithms."""

import pytest
import torch
from semilearn import BasicDataset, Trainer, get_algorithm, get_config, get_data_loader
from semilearn.core.hooks import Hook
from support import ROOT
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler
from torchvision.transforms import ToTensor

from usb_simis import InputError
from usb_simis.algorithms.hooks import LogitAdjustmentHook, SimiSHook
from usb_simis.nets.small_cnn import small_cnn
from usb_simis.testing.toy_runs import CONVERGING_RUN, generate_images

COUNTS_BY_SPLIT = {"labeled": (18, 6, 3), "unlabeled": (12, 12, 12), "test": (5, 5, 5)}


def generate_split(split_name):
    counts = COUNTS_BY_SPLIT[split_name]
    return generate_images(counts, seed=sum(counts))


class CustomDataset(Dataset):
    """A dataset that has none of the attributes of USB's datasets."""

    def __init__(self, split_name):
        self.images, self.labels = generate_split(split_name)
        self.is_unlabeled = split_name == "unlabeled"

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image = ToTensor()(self.images[index])
        if self.is_unlabeled:
            return {"idx_ulb": index, "x_ulb_w": image, "x_ulb_s": image}
        return {"idx_lb": index, "x_lb": image, "y_lb": self.labels[index]}


def build_trainer(**settings):
    config = get_config({"dataset": "custom", "num_classes": 3, "gpu": 0, "ema_m": 0.5, **CONVERGING_RUN, **settings})
    return Trainer(config, get_algorithm(config, lambda num_classes, **_: small_cnn(num_classes), None, None))


def build_usb_loaders(config):
    """Return labeled, unlabeled and test loaders over USB's `BasicDataset`."""
    transforms = {"transform": ToTensor(), "strong_transform": ToTensor()}
    labeled, unlabeled, test = (
        BasicDataset(config.algorithm, *generate_split(split_name), 3, is_ulb=split_name == "unlabeled", **transforms)
        for split_name in COUNTS_BY_SPLIT
    )
    training_loaders = [get_data_loader(config, dataset, 12, num_workers=0) for dataset in (labeled, unlabeled)]
    return [*training_loaders, DataLoader(test, 16)]


@pytest.mark.parametrize("base", ["fixmatch", "flexmatch", "simmatch"])
def test_fit_expands_a_custom_dataset_with_persistent_workers(base):
    trainer = build_trainer(algorithm=base, imb_algorithm="simis_la", epoch=12)
    epoch_by_step = []

    class EpochRecorder(Hook):
        def after_train_step(self, algorithm):
            epoch_by_step.append(algorithm.epoch)

    trainer.algorithm.register_hook(EpochRecorder())
    worker_options = {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "fork"}
    labeled_loader = DataLoader(CustomDataset("labeled"), 7, shuffle=True, **worker_options)
    test_loader = DataLoader(CustomDataset("test"), 16)
    trainer.fit(labeled_loader, DataLoader(CustomDataset("unlabeled"), 6, shuffle=True), test_loader)
    assert epoch_by_step.count(0) == 4 < max(epoch_by_step.count(epoch) for epoch in epoch_by_step)
    loaded_indices = [index for batch in labeled_loader for index in batch["idx_lb"].tolist()]
    assert sorted(loaded_indices) == list(range(len(labeled_loader.dataset)))
    assert len(labeled_loader.dataset) > 27
    assert trainer.evaluate(test_loader)["acc"] > 0.9


def test_fit_rejects_a_sampler_with_fixed_indices():
    labeled_loader = DataLoader(CustomDataset("labeled"), 6, sampler=WeightedRandomSampler([1] * 27, 27))
    with pytest.raises(InputError, match="WeightedRandomSampler would never draw"):
        build_trainer(imb_algorithm="simis").fit(labeled_loader, DataLoader(CustomDataset("unlabeled"), 6), None)


def test_fit_on_an_expanded_loader_starts_from_the_true_labels():
    first = build_trainer(imb_algorithm="simis_la")
    second = build_trainer(imb_algorithm="simis_la", algorithm="flexmatch")
    loaders = build_usb_loaders(first.config)
    first.fit(*loaders)
    assert len(loaders[0].dataset) > 27
    second.fit(*loaders)
    assert second.algorithm.labeled_counts == [18, 6, 3]


def test_second_fit_adjusts_the_logits_once():
    trainer = build_trainer(imb_algorithm="simis_la", num_train_iter=2, epoch=1, overwrite=True)
    trainer.fit(*build_usb_loaders(trainer.config))
    ce_loss, unadjusted_logits, offsets = trainer.algorithm.ce_loss, [], []
    ce_loss.register_forward_pre_hook(lambda _, arguments: unadjusted_logits.append(arguments[0]), prepend=True)
    ce_loss.register_forward_hook(lambda _, arguments, __: offsets.append(arguments[0] - unadjusted_logits[-1]))
    trainer.fit(*build_usb_loaders(trainer.config))
    assert offsets[-1][0].exp().tolist() == pytest.approx([18 / 27, 6 / 27, 3 / 27], abs=1e-5)


def test_public_hooks_run_and_are_saved_on_an_unmanaged_algorithm():
    trainer, restored = build_trainer(), build_trainer().algorithm
    for algorithm in (trainer.algorithm, restored):
        algorithm.register_hook(SimiSHook(marginal="labeled"))
        algorithm.register_hook(LogitAdjustmentHook())
    loaders = build_usb_loaders(trainer.config)
    trainer.fit(*loaders)
    assert not hasattr(trainer.algorithm, "reporter")
    assert loaders[0].dataset.targets[27:].tolist() == [1] * 4 + [2] * 5
    restored.load_model(f"{trainer.save_path}/latest_model.pth")
    assert torch.equal(restored.hooks_dict["SimiSHook"].added, trainer.algorithm.hooks_dict["SimiSHook"].added)


def test_logit_adjustment_raises_if_train_step_skips_ce_loss():
    trainer = build_trainer(imb_algorithm="simis_la")
    trainer.algorithm.train_step = lambda x_lb: ({"loss": trainer.algorithm.model(x_lb)["logits"].mean()}, {})
    with pytest.raises(InputError, match=r"to call self\.ce_loss"):
        trainer.fit(*build_usb_loaders(trainer.config))


def test_documented_trainer_example_converges():
    example = (ROOT / "docs/training.md").read_text().split("```python")[1].split("```")[0]
    exec(example, namespace := {})
    assert namespace["trainer"].evaluate(namespace["test"], use_ema_model=True)["acc"] > 0.7
