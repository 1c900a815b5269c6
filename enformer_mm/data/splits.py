"""Seeded train/val/test splits that keep copies, near duplicates and groups together."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping, Sequence

from enformer_mm.data.class_checks import get_present_classes, require_trained_classes
from enformer_mm.data.duplicates import link_near_duplicates
from enformer_mm.data.fingerprints import match_fingerprints
from enformer_mm.data.layouts.listing import CLASSIFICATION
from enformer_mm.data.samples import POLYP_FREE, SPLIT_NAMES, Sample
from enformer_mm.data.table import SampleTable
from enformer_mm.data.training_index import TrainingImageIndex
from enformer_mm.data.union_find import find_roots
from enformer_mm.errors import ErrorCollector, UserError, format_truncated_list

type DataSplit = dict[str, list[Sample]]
type _Edge = tuple[Hashable, Hashable]


def split_table(table: SampleTable, *, require_validation: bool = True) -> DataSplit:
    """Return the explicit splits of `table`, sampling any missing one from the training data."""
    pool = [sample for sample in table.samples if sample.split in ("train", None)]
    if not pool:
        raise UserError("The data has no train/ or TrainDataset/ directory to train on.")
    explicit = {
        split_name: [s for s in table.samples if s.split == split_name != "train"]
        for split_name in SPLIT_NAMES
    }
    # Copies of held-out images go to training, for `remove_cross_split_copies` to handle.
    copies = TrainingImageIndex.from_samples(explicit["val"] + explicit["test"]).find_matches(pool)
    copy_digests = {sample.digest for sample in copies}
    if originals := [sample for sample in pool if sample.digest not in copy_digests]:
        pool, explicit["train"] = originals, copies
    counts, seed = _compute_target_counts(table, pool), table.source.split_seed
    sampled = _sample_split(
        cluster_samples(pool, minimum_count=1 + sum(map(_has_nonzero_count, counts.values()))),
        counts,
        seed,
    )
    if (
        table.source.allow_group_overlap
        and _has_nonzero_count(counts["val"])
        and not sampled["val"]
    ):
        sampled = _sample_split(cluster_copies(pool), counts, seed)
    split = {split_name: explicit[split_name] + sampled[split_name] for split_name in SPLIT_NAMES}
    if require_validation and not split["val"]:
        raise UserError(describe_unsplittable_data(pool))
    _require_foreground(split)
    require_trained_classes(split)
    return split


def describe_unsplittable_data(pool: Sequence[Sample]) -> str:
    """Return the error message for a training `pool` that cannot provide a validation split."""
    groups = sorted({sample.group for sample in pool if sample.group})
    group_list = f": {format_truncated_list(groups)}" if groups else ""
    return (
        f"{pool[0].set_name} cannot be split: it has too few images, or too few groups (patients, "
        f"videos or runs of near duplicates), which are kept whole{group_list}. Add data, provide "
        "val/, or set --group-by. To split it image by image, which inflates scores, pass "
        "--allow-group-overlap"
    )


def describe_shared_groups(split: DataSplit) -> str | None:
    """Return a warning message if a group spans several splits of `split`, or else None.

    `--allow-group-overlap` permits such groups.
    """
    train, val, test = (
        {s.group for s in split[split_name] if s.group} for split_name in SPLIT_NAMES
    )
    if shared_groups := sorted(train & val | train & test | val & test):
        return (
            f"{len(shared_groups)} groups are in more than "
            "one split, which inflates scores if they are "
            f"the same patients: {format_truncated_list(shared_groups, 10)}"
        )
    return None


def remove_cross_split_copies(split: DataSplit, *, drop: bool) -> DataSplit:
    """Return `split` without the training and validation copies of held-out images.

    An exact copy of a test image is a data error, and raises `UserError` unless `drop` is True. An
    inexact copy may be a static video frame, which public datasets contain, and is always removed.
    """
    errors = ErrorCollector()
    test = {sample.digest: sample for sample in split["test"]}
    errors.add_messages(
        f"{sample.image}: is a copy of a test image ({test[sample.digest].image}). Remove one, or "
        "pass --drop-test-copies to train without such images."
        for sample in split["train"] + split["val"]
        if sample.digest in test and not drop
    )
    errors.raise_if_any()
    deduplicated: DataSplit = {}
    held_out = TrainingImageIndex()
    for split_name in reversed(SPLIT_NAMES):
        copies = {sample.digest for sample in held_out.find_matches(split[split_name])}
        deduplicated[split_name] = [
            sample for sample in split[split_name] if sample.digest not in copies
        ]
        held_out |= TrainingImageIndex.from_samples(deduplicated[split_name])
        if split[split_name] and not deduplicated[split_name]:
            raise UserError(f"Every {split_name} image is a copy of a validation or test image.")
    return deduplicated


def cluster_samples(samples: Sequence[Sample], minimum_count: int = 1) -> list[list[Sample]]:
    """Return clusters of `samples` connected by a shared group, copies or near duplicates.

    Dark or blurred frames of different patients are similar and can merge unrelated clusters. If
    there are fewer than `minimum_count` clusters, or one cluster contains more than half of
    `samples`, near-duplicate edges are therefore restricted to ungrouped samples.
    """
    edges: list[_Edge] = [(s.digest, ("group", s.group)) for s in samples if s.group is not None]
    edges += _link_copies(samples)

    def cluster_near_duplicates(candidates: Sequence[Sample]) -> list[list[Sample]]:
        similarity_edges = [(a.digest, b.digest) for a, b in link_near_duplicates(candidates)]
        return _find_components(samples, [*edges, *similarity_edges])

    clusters = cluster_near_duplicates(samples)
    ungrouped = [sample for sample in samples if sample.group is None]
    is_collapsed = len(clusters) < minimum_count or any(2 * len(c) > len(samples) for c in clusters)
    if is_collapsed and len(ungrouped) < len(samples):
        return cluster_near_duplicates(ungrouped)
    return clusters


def cluster_copies(samples: Sequence[Sample]) -> list[list[Sample]]:
    """Return the clusters of `samples` linked as copies, ignoring groups and near duplicates."""
    return _find_components(samples, _link_copies(samples))


def _link_copies(samples: Sequence[Sample]) -> list[_Edge]:
    # Sorted, so that the listing order cannot decide between equally close copies.
    distinct = sorted({sample.digest: sample.fingerprint for sample in samples}.items())
    fingerprints = [text for _, text in distinct]
    return [
        (distinct[i][0], distinct[j][0]) for i, j in match_fingerprints(fingerprints, fingerprints)
    ]


def _find_components(samples: Sequence[Sample], edges: Iterable[_Edge]) -> list[list[Sample]]:
    roots, clusters = find_roots(edges), defaultdict(list)
    for sample in samples:
        clusters[roots.get(sample.digest, sample.digest)].append(sample)
    return list(clusters.values())


def _has_nonzero_count(counts: Mapping[str, float]) -> bool:
    return any(counts.values())


def _compute_target_counts(
    table: SampleTable, pool: Sequence[Sample]
) -> dict[str, dict[str, float]]:
    """Return the sample counts to hold out from `pool`, keyed by split name and then by stratum.

    An explicit validation split is detected separately for the sets of `--negatives` and for the
    other sets, since either category may have one while the other does not.
    """
    explicit = {(s.set_name.startswith(POLYP_FREE), s.split) for s in table.samples}
    has_no_test = not explicit & {(False, "train"), (False, "test")}
    # 720/80/200 of Kvasir's 1000 per class.
    val, test = (0.08, 0.2) if table.kind == CLASSIFICATION else (0.1, 0.1)
    targets: dict[str, dict[str, float]] = {"val": defaultdict(float), "test": defaultdict(float)}
    for (name, split_name, stratum), count in Counter(
        (s.set_name, s.split, s.stratum) for s in pool
    ).items():
        needs_test_split = split_name is None and has_no_test
        if (name.startswith(POLYP_FREE), "val") not in explicit:
            targets["val"][stratum] += count * (val if needs_test_split else 0.1)
        targets["test"][stratum] += count * test * needs_test_split
    return targets


def _sample_split(
    clusters: list[list[Sample]], targets: Mapping[str, Mapping[str, float]], seed: int
) -> DataSplit:
    def get_shuffle_key(cluster: list[Sample]) -> bytes:  # Independent of names and their order.
        return hashlib.sha256(f"{seed}:{min(s.digest for s in cluster)}".encode()).digest()

    remaining = sorted(clusters, key=get_shuffle_key)
    sampled: DataSplit = {}
    for split_name in ("val", "test"):
        sampled[split_name], remaining = _select_clusters(remaining, targets[split_name])
    sampled["train"] = [sample for cluster in remaining for sample in cluster]
    return {
        split_name: sorted(samples, key=lambda s: (s.digest, s.name))
        for split_name, samples in sampled.items()
    }


def _select_clusters(
    clusters: list[list[Sample]], targets: Mapping[str, float]
) -> tuple[list[Sample], list[list[Sample]]]:
    """Return (selected samples, remaining `clusters`), approximating the per-stratum `targets`."""
    counts = [Counter(sample.stratum for sample in cluster) for cluster in clusters]
    # The last cluster with a class stays, also if that class is no sample's stratum.
    classes = [
        {c for s in cluster for c in (s.stratum, *get_present_classes(s))} for cluster in clusters
    ]
    remaining = Counter(name for names in classes for name in names)
    selected_counts: Counter[str] = Counter()
    selected_indices: set[int] = set()

    def select_cluster(index: int) -> None:
        if all(remaining[c] > 1 for c in classes[index]) and all(targets[s] for s in counts[index]):
            selected_indices.add(index)
            selected_counts.update(counts[index])
            remaining.subtract(classes[index])

    for index, count in enumerate(counts):
        if (
            sum(
                abs(targets[s] - selected_counts[s] - n) - abs(targets[s] - selected_counts[s])
                for s, n in count.items()
            )
            < 0
        ):
            select_cluster(index)
    for index in sorted(range(len(clusters)), key=lambda index: len(clusters[index])):
        if index not in selected_indices and any(
            not selected_counts[stratum] for stratum in counts[index]
        ):
            select_cluster(index)  # Every cluster exceeds the target, so use the smallest.
    selected = [sample for index in selected_indices for sample in clusters[index]]
    return selected, [
        cluster for index, cluster in enumerate(clusters) if index not in selected_indices
    ]


def _require_foreground(split: DataSplit) -> None:
    train = split["train"]
    if all(sample.label is None and not sample.polyp_area for sample in train):
        directory = next(
            (s.annotation.path.parent for s in train if s.annotation), "The training set"
        )
        raise UserError(
            f"{directory}: no training mask marks a polyp. Polyps must be bright on a black "
            "ground, or have their values named with --classes."
        )
