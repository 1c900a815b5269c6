"""Selection of the samples that `test` may score: those that the model has not seen."""

import json
from dataclasses import dataclass
from pathlib import Path

from enformer_mm.data.samples import Sample
from enformer_mm.data.table import SampleTable, select_test_samples
from enformer_mm.data.training_index import TrainingImageIndex
from enformer_mm.errors import UserError
from enformer_mm.files.atomic import write_text

_EXCLUDED_NAMES_FILE = ".left_out.json"


@dataclass(frozen=True)
class EvaluationSet:
    """The samples to score, and a record of those that were excluded."""

    samples: list[Sample]
    excluded: dict[str, list[str]]
    """Names of the images that the model or an ancestor trained or validated on, by set name."""
    shared_groups: dict[str, int]
    """The number of scored groups that also occur in the training data, keyed by set name."""
    encodings: dict[str, str]
    training_images_known: bool

    def get_protocol(self) -> dict[str, object]:
        """Return a dict of the exclusion and encoding fields for the protocol in scores.json."""
        return {
            "training_images_known": self.training_images_known,
            "left_out": {name: len(names) for name, names in self.excluded.items() if names},
            "shared_groups": self.shared_groups,
            "masks": self.encodings,
        }

    def save_excluded_names(self, maps_directory: Path) -> None:
        """Write each set's excluded names under `maps_directory`, so that `score` skips them."""
        for name, names in self.excluded.items() if maps_directory.is_dir() else ():
            write_text(maps_directory / name / _EXCLUDED_NAMES_FILE, json.dumps(names))


def read_excluded_names(maps_directory: Path) -> set[str] | None:
    """Return the excluded names stored in `maps_directory`, or None if there is no list."""
    path = maps_directory / _EXCLUDED_NAMES_FILE
    return set(json.loads(path.read_bytes())) if path.is_file() else None


def select_unseen_samples(table: SampleTable, seen: TrainingImageIndex) -> EvaluationSet:
    """Return an `EvaluationSet` of the test samples of `table` that match no image in `seen`."""
    candidates = select_test_samples(table.samples)
    seen_digests = {sample.digest for sample in seen.find_matches(candidates)}
    samples = [sample for sample in candidates if sample.digest not in seen_digests]
    if not samples:
        raise UserError(
            f"{table.source.root}: the model trained or validated on every one of these images, "
            "or on copies of them, so a score would be inflated. Test on other data."
        )
    excluded: dict[str, list[str]] = {sample.set_name: [] for sample in candidates}
    for sample in candidates:
        if sample.digest in seen_digests:
            excluded[sample.set_name].append(sample.name)
    shared = {
        name: seen.find_shared_groups(s for s in samples if s.set_name == name) for name in excluded
    }
    return EvaluationSet(
        samples,
        excluded,
        {name: len(groups) for name, groups in shared.items() if groups},
        {name: text for name, text in table.encodings.items() if name in excluded},
        bool(seen),
    )
