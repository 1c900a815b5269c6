"""The record of a model's training images, which holds no file names and no full-size images."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from enformer_mm.data.fingerprints import match_fingerprints, truncate_fingerprint
from enformer_mm.data.samples import Sample


@dataclass(frozen=True, repr=False)
class TrainingImageIndex:
    """Hashes and thumbnails of the images that a model trained or validated on."""

    digests: frozenset[str] = frozenset()
    fingerprints: frozenset[str] = frozenset()
    groups: frozenset[str] = frozenset()
    """Hashes of the group names. They stay in the run directory, and are not exported."""

    @classmethod
    def from_samples(cls, samples: Iterable[Sample]) -> TrainingImageIndex:
        """Build the index of scanned `samples`."""
        samples = list(samples)
        return cls(
            frozenset(sample.digest for sample in samples),
            frozenset(
                truncate_fingerprint(sample.fingerprint) for sample in samples if sample.fingerprint
            ),
            frozenset(_hash_group(sample.group) for sample in samples if sample.group),
        )

    @classmethod
    def from_json(cls, stored: Mapping[str, Any]) -> TrainingImageIndex:
        """Build an index from the checkpoint metadata `stored`. A missing key counts as empty."""
        keys = ("seen", "seen_fingerprints", "seen_groups")
        return cls(*(frozenset(stored.get(key) or ()) for key in keys))

    def to_json(self) -> dict[str, list[str]]:
        """Return a JSON-serializable dict of the index for checkpoint metadata."""
        return {
            "seen": sorted(self.digests),
            "seen_fingerprints": sorted(self.fingerprints),
            "seen_groups": sorted(self.groups),
        }

    def __or__(self, other: TrainingImageIndex) -> TrainingImageIndex:
        return TrainingImageIndex(
            self.digests | other.digests,
            self.fingerprints | other.fingerprints,
            self.groups | other.groups,
        )

    def __len__(self) -> int:
        return len(self.digests)

    def __repr__(self) -> str:
        return f"<TrainingImageIndex: {len(self)} images>"

    def find_matches(self, samples: Iterable[Sample]) -> list[Sample]:
        """Return the `samples` that are in the index, or are copies of images in it."""
        samples = list(samples)
        unmatched = ["" if s.digest in self.digests else s.fingerprint for s in samples]
        copies = {index for index, _ in match_fingerprints(unmatched, sorted(self.fingerprints))}
        return [s for index, s in enumerate(samples) if s.digest in self.digests or index in copies]

    def find_shared_groups(self, samples: Iterable[Sample]) -> set[str]:
        """Return the set of group names of `samples` whose hashes are in the index."""
        names = {sample.group for sample in samples}
        return {name for name in names if name and _hash_group(name) in self.groups}


def _hash_group(group: str) -> str:
    return hashlib.sha256(f"group:{group}".encode(errors="replace")).hexdigest()[:16]
