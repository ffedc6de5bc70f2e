import torch

from usb_simis.functional.label_quality import find_label_issues, rank_for_labeling


def test_find_label_issues_ignores_class_rarity():
    logits = torch.tensor([[0.98, 0.01, 0.01], [0.6, 0.1, 0.3], [0.001, 0.998, 0.001], [0.9, 0.05, 0.05]]).log()
    indices, predictions = find_label_issues(logits, torch.tensor([1, 2, 0, 0]), [100, 50, 1])
    assert (indices.tolist(), predictions.tolist()) == ([2, 0], [1, 0])


def test_rank_for_labeling_prefers_uncertain_images_of_rare_classes():
    logits = torch.tensor([[0.5, 0.499, 0.001], [0.0005, 0.0005, 0.999], [0.25, 0.25, 0.5]]).log()
    order = rank_for_labeling(logits.repeat_interleave(50, 0), [100, 100, 1], torch.Generator().manual_seed(0))
    assert (order[:30] >= 100).float().mean() > 0.9
