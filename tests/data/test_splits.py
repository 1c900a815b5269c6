from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enformer_mm.data.samples import Sample
from enformer_mm.data.source import DataSource
from enformer_mm.data.splits import remove_cross_split_copies, split_table
from enformer_mm.data.table import SampleTable
from enformer_mm.errors import UserError


def make_sample(index, **fields):
    return Sample(
        str(index),
        "s",
        Path(f"{index}.png"),
        **{"digest": str(index), "class_areas": (0.1,)} | fields,
    )


def split_samples(samples, kind="segmentation", seed=0):
    return split_table(SampleTable(DataSource("s", split_seed=seed), kind, (), list(samples)))


def get_digests(splits):
    return {name: sorted(s.digest for s in samples) for name, samples in splits.items()}


def test_split_has_the_published_sample_counts():
    benchmark = split_samples(make_sample(i, split="train") for i in range(1450))
    assert list(map(len, benchmark.values())) == [1305, 145, 0]
    kvasir = split_samples(
        [make_sample(i, label=f"c{i % 8}") for i in range(8000)], "classification"
    )
    for name, count in (("train", 720), ("val", 80), ("test", 200)):
        assert list(Counter(s.label for s in kvasir[name]).values()) == [count] * 8


@given(
    st.lists(st.tuples(st.integers(0, 60), st.none() | st.sampled_from("abcdefg")), max_size=60),
    st.randoms(),
)
def test_split_keeps_copies_and_groups_together_in_any_order(entries, random):
    samples = [
        make_sample(i, digest=f"d{digest}", group=group)
        for i, (digest, group) in enumerate(entries)
    ]
    samples += map(make_sample, range(100, 103))
    splits = split_samples(samples)
    assert all(splits.values())
    assert sum(map(len, splits.values())) == len(samples)
    for field in ("digest", "group"):
        assignments = {
            (getattr(s, field), name)
            for name, members in splits.items()
            for s in members
            if getattr(s, field)
        }
        assert len(assignments) == len({key for key, _ in assignments})
    random.shuffle(samples)
    assert get_digests(
        split_samples([replace(s, name=f"x{i}") for i, s in enumerate(samples)])
    ) == get_digests(splits)


def test_split_depends_on_the_seed():
    samples = list(map(make_sample, range(100)))
    assert get_digests(split_samples(samples, seed=1)) != get_digests(
        split_samples(samples, seed=0)
    )


def test_every_split_contains_a_polyp_free_video():
    negatives = [make_sample(100 + i, class_areas=(0,), group=f"video{i % 3}") for i in range(90)]
    for members in split_samples([*map(make_sample, range(100)), *negatives]).values():
        assert sum(not s.polyp_area for s in members) == 30


def test_split_rejects_one_group_and_empty_masks():
    with pytest.raises(UserError, match="cannot be split"):
        split_samples([make_sample(i, group="one") for i in range(20)])
    with pytest.raises(UserError, match="no training mask marks a polyp"):
        split_samples([make_sample(i, class_areas=(0,)) for i in range(20)])


def test_cross_split_copies_are_rejected_or_dropped():
    splits = {
        "train": list(map(make_sample, (1, 2, 3))),
        "val": [make_sample(2)],
        "test": [make_sample(3)],
    }
    with pytest.raises(UserError, match=r"3\.png: is a copy.*--drop-test-copies"):
        remove_cross_split_copies(splits, drop=False)
    assert get_digests(remove_cross_split_copies(splits, drop=True)) == {
        "train": ["1"],
        "val": ["2"],
        "test": ["3"],
    }
