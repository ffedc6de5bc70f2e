"""Property tests of splits, votes and settings. Those of quotas and selection are in tests/functional."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, run_python

from usb_simis.data.annotations import read_source
from usb_simis.data.splitting import Split, split_dataset
from usb_simis.data.store import Store
from usb_simis.settings.schema import Settings, TableSettings
from usb_simis.settings.yaml_files import dump_yaml, parse_assignments, parse_yaml
from usb_simis.training.merging import combine_settings
from usb_simis.training.resolution import resolve_settings


@given(st.lists(st.integers(1, 30), min_size=2, max_size=6), st.integers(1, 100), st.integers(0, 2**32 - 1))
def test_split_dataset_uses_each_image_once_and_keeps_a_label_in_each_class(counts, percent, seed):
    labels = np.repeat(range(len(counts)), counts)
    indices, names = np.arange(len(labels)), list(map(str, range(len(labels))))
    empty, classes = indices[:0], names[: len(counts)]
    unsplit = Split(classes, Store(empty), labels, names, indices, empty, empty, empty, [], content_digests=names)
    settings = Settings(labeled_fraction=percent / 100, seed=seed, include_lb_to_ulb=False)
    split = split_dataset(unsplit, settings)
    assert sorted([*split.labeled, *split.unlabeled]) == indices.tolist()
    assert split.labeled_counts == [max(1, count * percent // 100) for count in counts]
    assert (split_dataset(unsplit, settings).labeled == split.labeled).all()


@given(
    st.lists(st.lists(st.sampled_from(["a", "NA", "007"]), min_size=1, max_size=5), min_size=1, max_size=6),
    st.sampled_from([0, 0.5, 0.75, 1]),
    st.integers(0, 99),
)
def test_read_source_gives_the_same_labels_for_any_vote_order_and_layout(votes, agreement, seed):
    votes = [["a"], ["NA"], ["007"], *votes]
    expected, long_rows, wide_rows, count_rows = {}, [], [], []
    for index, image_votes in enumerate(votes):
        image, vote_counts = f"{index}.png", Counter(image_votes)
        Path(image).touch()
        (majority_label, max_count), *other_counts = vote_counts.most_common()
        if max_count >= agreement * len(image_votes) and all(count < max_count for _, count in other_counts):
            expected[image] = majority_label
        long_rows += [f"{image},{annotator},{label}" for annotator, label in enumerate(image_votes)]
        wide_rows.append(",".join([image, *image_votes]))
        count_rows.append(f"{image},{vote_counts['a']},{vote_counts['NA']},{vote_counts['007']}")
    tables = {
        "long": ("image,annotator,label", long_rows),
        "wide": ("image,p,q,r,s,t", wide_rows),
        "counts": ("image,a,NA,007", count_rows),
    }
    for layout, (header, rows) in tables.items():
        random.Random(seed).shuffle(rows)
        Path("votes.csv").write_text("\n".join([header, *rows]))
        source = read_source("votes.csv", TableSettings(votes=layout, vote_agreement=agreement))
        labeled = zip(source.train.images, source.train.labels, strict=True)
        assert {Path(image).name: source.classes[label] for image, label in labeled} == expected
        assert len(source.unlabeled.images) == len(votes) - len(expected)


@given(
    st.fixed_dictionaries(
        {"imb_algorithm": st.sampled_from(["simis", "simis_plus", "abc", None])},
        optional={
            "lr": st.floats(0, 1e9),
            "seed": st.integers(0, 2**32 - 1),
            "num_train_iter": st.integers(1, 10**7),
            "save_name": st.sampled_from(["007", "1e3", "true", "no", "a: b", "é #", "2027-01-04"]),
            "use_cat": st.booleans(),
            "simis_share": st.floats(0.01, 1),
        },
    )
)
def test_settings_round_trip_through_assignments_and_yaml(settings):
    def resolve_saved_settings(overrides):
        return resolve_settings(combine_settings([{"dataset": "digits"}, overrides])).saved_settings

    saved = resolve_saved_settings(settings)
    assert all(saved.get(key, value) == value for key, value in settings.items())
    assert resolve_saved_settings(parse_assignments(f"{key}={value}" for key, value in settings.items())) == saved
    assert resolve_saved_settings(parse_yaml(dump_yaml(saved), "the saved settings")) == saved


def test_fuzzer_finds_no_unexpected_exception():
    assert run_python(ROOT / "benchmarks/fuzz.py", "fuzz", "--inputs=1000").stdout.endswith("refusals, 0 faults\n")
