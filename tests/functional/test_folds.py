import numpy as np
import torch
from hypothesis import given
from hypothesis import strategies as st

from usb_simis.functional.folds import assign_folds, find_groups, link_equal_values
from usb_simis.functional.near_duplicates import find_near_duplicates


def test_find_groups_joins_pairs_transitively():
    assert find_groups(5, link_equal_values(["a", "", "a", "", "b"]), np.array([[2], [4]])).tolist() == [0, 1, 0, 2, 0]


def test_assign_folds_matches_known_values():
    labels, groups = np.array([0, 0, 0, 1, 1, 2, 3]), np.array([0, 1, 2, 3, 3, 4, 0])
    folds = assign_folds(labels, groups, np.arange(7) != 1)
    assert folds.indices.tolist() == [0, 1, 2, -1, -1, -1, 0]
    assert folds.is_predictable.tolist() == [True] * 3 + [False] * 4
    assert folds.is_scored.tolist() == [True, False, True] + [False] * 4


@given(st.lists(st.tuples(st.integers(0, 4), st.integers(0, 15)), min_size=1, max_size=60))
def test_assign_folds_never_splits_a_group_and_trains_on_every_scored_class(images):
    labels, groups = np.array(images).T
    folds = assign_folds(labels, groups, np.ones(len(labels), dtype=bool))
    assert all(len(set(folds.indices[groups == group])) == 1 for group in groups)
    for label, fold in zip(labels[folds.is_scored], folds.indices[folds.is_scored], strict=True):
        assert fold >= 0
        assert label in labels[folds.indices != fold]


def test_find_near_duplicates_links_a_shifted_darker_copy_and_no_blank_images():
    generator = torch.Generator().manual_seed(0)
    pixels = torch.randint(256, (40, 32, 32, 3), generator=generator)
    pixels[7], pixels[20:23] = pixels[3].roll((1, 2), (0, 1)) // 2, 255
    pairs = find_near_duplicates(torch.randn(40, 384, generator=generator), pixels, torch.arange(40) // 20)
    assert set(map(tuple, pairs.T.tolist())) == {(3, 7), (7, 3)}
