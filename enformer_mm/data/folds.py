"""Assignment of a table's samples to the folds of a cross-validation."""

import hashlib
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from enformer_mm.data.class_checks import get_present_classes
from enformer_mm.data.layouts.columns import read_columns
from enformer_mm.data.leakage import require_disjoint_groups
from enformer_mm.data.samples import POLYP_FREE, Sample
from enformer_mm.data.splits import cluster_copies, cluster_samples
from enformer_mm.data.table import SampleTable
from enformer_mm.errors import UserError
from enformer_mm.files.text import read_json, read_rows
from enformer_mm.validation import require_integer

BY_SET = "set"
MAX_FOLDS = 100


@dataclass(frozen=True)
class Fold:
    """One fold of a cross-validation."""

    name: str
    """The fold number, or the name of the held-out set."""
    held_out: list[Sample]
    training: list[Sample]
    """The training samples, from which the validation split is sampled."""


def make_folds(table: SampleTable, count: int | str, *, stored: Path | None = None) -> list[Fold]:
    """Return the cross-validation folds of `table`, excluding its explicit test split.

    Each image is held out once. `count` is the number of folds, or `BY_SET`.

    `stored` is the path of a saved folds.csv. Its folds are returned if their images, fold
    count and split seed match, so that cross-validation can resume after the assignment algorithm
    has changed.
    """
    samples = [sample for sample in table.samples if sample.split != "test"]
    if not samples or (count == BY_SET and len(_list_set_names(samples)) < 2):
        samples = list(table.samples)
    # The folds replace the user's split, except for a test split that stays out of them.
    pooled_ids = set(map(id, samples))
    relabelled = [replace(s, split="train") if id(s) in pooled_ids else s for s in table.samples]
    require_disjoint_groups(replace(table, samples=relabelled))
    seed = table.source.split_seed
    if stored and (restored_folds := _read_stored_folds(stored, samples, count, seed)):
        for fold in restored_folds:
            require_disjoint_groups(replace(table, samples=fold.training + fold.held_out))
        return restored_folds
    minimum_count = 1 if count == BY_SET else require_integer("folds", count, 2)
    clusters = cluster_samples(samples, minimum_count)
    if table.source.allow_group_overlap and len(clusters) < minimum_count:
        clusters = cluster_copies(samples)
    if count == BY_SET:
        names = _list_set_names(samples)
        if len(names) < 2:
            raise UserError(
                f"--folds set: {table.source.root} is one set. Give each centre a name in a "
                "manifest's `set` column."
            )
        fold_samples = [[s for s in samples if s.set_name == name] for name in names]
        unassigned = ([s for s in cluster if s.set_name not in names] for cluster in clusters)
        for members, extra_members in zip(
            fold_samples,
            _assign_clusters(list(filter(None, unassigned)), len(names), seed),
            strict=True,
        ):
            members += extra_members
    else:
        if minimum_count > min(len(clusters), MAX_FOLDS):
            raise UserError(
                f"--folds {count}: the limit is {MAX_FOLDS}, and this data has {len(clusters)} "
                "groups, runs of near duplicates or single images to distribute. To divide groups, "
                "which inflates scores, pass --allow-group-overlap"
            )
        fold_samples = _assign_clusters(clusters, int(count), seed)
        names = [str(number) for number in range(1, len(fold_samples) + 1)]
    folds = []
    for name, members in zip(names, fold_samples, strict=True):
        held_out = set(map(id, members))
        # With folds by set, a group or a copy can span two folds. It is then not trained on.
        trainable_ids = {
            id(s) for cluster in clusters if held_out.isdisjoint(map(id, cluster)) for s in cluster
        }
        test = [replace(s, split="test") for s in samples if id(s) in held_out]
        training = [replace(s, split="train") for s in samples if id(s) in trainable_ids]
        folds.append(Fold(name, test, training))
    return folds


def _read_stored_folds(
    path: Path, samples: Sequence[Sample], count: int | str, seed: int
) -> list[Fold]:
    """Return the folds in the directory of `path`, or [] if `samples`, `count` or `seed` differ."""
    with suppress(UserError):  # The caller rejects a study whose files are corrupt.
        _, *rows = list(read_rows(path, lambda cells: cells[-1] == "fold")) or [(0, [])]
        names = {cells[-1] for _, cells in rows}
        numbers = [str(index + 1) for index in range(len(names))]
        expected_names = _list_set_names(samples) if count == BY_SET else numbers
        options = read_json(path.with_name("data.json"))
        if count not in (BY_SET, len(names)) or names != set(expected_names):
            return []
        if not isinstance(options, dict) or options.get("split_seed", 0) != seed:
            return []
        folds = []
        for number, name in enumerate(expected_names, start=1):
            manifest = read_columns(path.with_name(f"fold{number}.csv"))
            split_names = {row["image"]: row.get("split") for row in manifest}
            test, training = (
                [
                    replace(s, split=split_name)
                    for s in samples
                    if split_names.get(str(s.image)) == split_name
                ]
                for split_name in ("test", "train")
            )
            folds.append(Fold(name, test, training))
        if sum(len(fold.held_out) for fold in folds) == len(samples) == len(rows):
            return folds
    return []


def _list_set_names(samples: Sequence[Sample]) -> list[str]:
    return sorted({s.set_name for s in samples if not s.set_name.startswith(POLYP_FREE)})


def _assign_clusters(clusters: list[list[Sample]], count: int, seed: int) -> list[list[Sample]]:
    """Assign `clusters` to `count` class-balanced folds, largest first; return the sample lists."""
    class_counts = [
        Counter(name for s in cluster for name in _list_strata(s)) for cluster in clusters
    ]
    totals = sum(class_counts, Counter[str]())

    def get_sort_key(index: int) -> tuple[float, bytes]:  # Independent of the listing order.
        digest = min(sample.digest for sample in clusters[index])
        weight = max(n / totals[name] for name, n in class_counts[index].items())
        return -weight, hashlib.sha256(f"{seed}:{digest}".encode()).digest()

    fold_samples: list[list[Sample]] = [[] for _ in range(count)]
    fold_counts: list[Counter[str]] = [Counter() for _ in range(count)]
    for index in sorted(range(len(clusters)), key=get_sort_key):
        costs = [
            (
                sum(
                    n * counts[name] / totals[name] ** 2 for name, n in class_counts[index].items()
                ),
                len(members),
            )
            for counts, members in zip(fold_counts, fold_samples, strict=True)
        ]
        fold = costs.index(min(costs))
        fold_samples[fold] += clusters[index]
        fold_counts[fold] += class_counts[index]
    return fold_samples


def _list_strata(sample: Sample) -> list[str]:
    return get_present_classes(sample) or [sample.stratum]
