"""Inspection of DATA without a model: its samples, its split, its duplicates and its errors."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations
from pathlib import Path

from enformer_mm.data.duplicates import decode_descriptors, find_near_duplicates
from enformer_mm.data.fingerprints import match_fingerprints
from enformer_mm.data.samples import Sample
from enformer_mm.data.source import DataSource
from enformer_mm.data.splits import DataSplit, remove_cross_split_copies, split_table
from enformer_mm.data.table import SampleTable, scan_table
from enformer_mm.errors import ErrorCollector


@dataclass(frozen=True)
class Duplicate:
    """A pair of equal or similar images, with the set and split of each."""

    first: Sample
    second: Sample
    locations: tuple[str, str]
    kind: str
    """'exact'; 'copy', if resized, recompressed, rotated or edited; or 'near', if only similar."""
    similarity: float = 1.0


@dataclass(frozen=True)
class Audit:
    """The sample table, split, duplicates and errors that `audit_data` returns."""

    table: SampleTable
    split: DataSplit
    """The split that `train` would use; empty if none can be generated."""
    duplicates: list[Duplicate]
    errors: ErrorCollector


def audit_data(source: DataSource) -> Audit:
    """Read every file of `source` and return an `Audit`, with file errors collected in `errors`."""
    errors = ErrorCollector()
    table = scan_table(source, None, errors)
    initial_split: DataSplit = {}
    split: DataSplit = {}
    if any(sample.split in ("train", None) for sample in table.samples):
        with errors.collect_errors():
            split = initial_split = split_table(table, require_validation=False)
            split = remove_cross_split_copies(initial_split, drop=False)
    locations = {sample.image: sample.set_name for sample in table.samples}
    set_splits = {
        (s.set_name, split_name) for split_name, samples in initial_split.items() for s in samples
    }
    for split_name, samples in initial_split.items():
        multi_split_sets = {name for name, other in set_splits if other != split_name}
        locations |= {
            s.image: f"{s.set_name} ({split_name})"
            for s in samples
            if s.set_name in multi_split_sets
        }
    return Audit(table, split, _find_duplicates(table.samples, locations), errors)


def _find_duplicates(samples: Sequence[Sample], locations: dict[Path, str]) -> list[Duplicate]:
    """Return a `Duplicate` for each exact, copy or near-duplicate pair found in `samples`."""

    def make_duplicate(
        first: Sample, second: Sample, kind: str, similarity: float = 1.0
    ) -> Duplicate:
        return Duplicate(
            first, second, (locations[first.image], locations[second.image]), kind, similarity
        )

    duplicates = []
    by_digest: dict[str, dict[str, Sample]] = defaultdict(dict)
    for sample in samples:
        if (
            first := by_digest[sample.digest].setdefault(locations[sample.image], sample)
        ) is not sample:
            duplicates.append(make_duplicate(first, sample, "exact"))
    for by_location in by_digest.values():
        duplicates += [
            make_duplicate(a, b, "exact") for a, b in combinations(by_location.values(), 2)
        ]
    if not (
        distinct := [
            sample for by_location in by_digest.values() for sample in by_location.values()
        ]
    ):
        return duplicates
    vectors = decode_descriptors(distinct)
    near_pairs = find_near_duplicates(vectors, [locations[sample.image] for sample in distinct])
    fingerprints = [sample.fingerprint for sample in distinct]
    copies = {
        (min(indices), max(indices)) for indices in match_fingerprints(fingerprints, fingerprints)
    }
    pairs = [(i, j, "copy", 1.0) for i, j in sorted(copies)]
    pairs += [
        (i, j, "near", pair_similarity)
        for i, j, pair_similarity in near_pairs
        if (i, j) not in copies
    ]
    return duplicates + [
        make_duplicate(distinct[i], distinct[j], kind, pair_similarity)
        for i, j, kind, pair_similarity in pairs
        if distinct[i].digest != distinct[j].digest
    ]
