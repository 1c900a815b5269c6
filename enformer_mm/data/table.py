"""DATA as one table of samples, independent of its layout."""

import shlex
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

from enformer_mm.data.class_checks import (
    assign_classes,
    iter_class_name_errors,
    iter_untrained_label_errors,
)
from enformer_mm.data.label_map import LabelMap
from enformer_mm.data.label_statistics import LabelStatistics
from enformer_mm.data.layouts import list_samples
from enformer_mm.data.layouts.listing import CLASSIFICATION
from enformer_mm.data.samples import POLYP_FREE, Sample
from enformer_mm.data.scan import scan_samples
from enformer_mm.data.source import DataSource
from enformer_mm.data.unreviewed import exclude_unreviewed_samples
from enformer_mm.errors import ErrorCollector, UserError, format_truncated_list


@dataclass(frozen=True)
class SampleTable:
    """The samples of a dataset, with its class names and the warnings from loading it."""

    source: DataSource
    kind: str
    """'segmentation' or 'classification'."""
    classes: tuple[str, ...]
    """The class names, excluding the background."""
    samples: Sequence[Sample] = field(repr=False)
    encodings: dict[str, str] = field(default_factory=dict)
    """A description of the label-to-class mapping, keyed by set name."""
    warnings: list[str] = field(default_factory=list)

    def group_by_set(self) -> dict[str, list[Sample]]:
        """Return the samples in a dict keyed by `Sample.set_name`."""
        sets = defaultdict(list)
        for sample in self.samples:
            sets[sample.set_name].append(sample)
        return dict(sets)

    def remap_classes(self, model_classes: Iterable[str]) -> SampleTable:
        """Return the table reindexed to `model_classes`, which must include its used classes."""
        model_classes = tuple(model_classes)
        if model_classes == self.classes:
            return self
        renamed = (
            {self.classes[0]: model_classes[0]}
            if len(self.classes) == len(model_classes) == 1
            else {}
        )
        if self.kind == CLASSIFICATION:
            renamed = {}
        unknown_classes = [
            name
            for name in self._list_used_classes()
            if renamed.get(name, name) not in model_classes
        ]
        if unknown_classes:
            option = shlex.quote(",".join(f"{name}=LABEL" for name in model_classes))
            raise UserError(
                f"The classes differ: {self.source.root} has {', '.join(self.classes)}, but the "
                f"model knows {', '.join(model_classes)}. Say which of the data's labels each is, "
                f"with --classes {option} (LABEL+LABEL merges two)."
            )
        if self.kind == CLASSIFICATION or not self.samples:
            return replace(self, classes=model_classes)
        previous_label_map = self.samples[0].label_map
        aliases = {label: renamed.get(name, name) for label, name in previous_label_map.aliases}
        label_map = LabelMap(
            model_classes, previous_label_map.rules, tuple((renamed | aliases).items())
        )
        names = [renamed.get(name, name) for name in self.classes]

        def remap_sample(sample: Sample) -> Sample:
            by_name = dict(zip(names, sample.class_areas, strict=False))
            areas = (
                tuple(by_name.get(name, 0.0) for name in model_classes)
                if sample.class_areas
                else ()
            )
            return replace(sample, label_map=label_map, class_areas=areas)

        return replace(self, classes=model_classes, samples=list(map(remap_sample, self.samples)))

    def _list_used_classes(self) -> list[str]:
        if self.kind == CLASSIFICATION or not all(sample.class_areas for sample in self.samples):
            return list(self.classes)
        return [
            c for n, c in enumerate(self.classes) if any(s.class_areas[n] for s in self.samples)
        ]


def list_table(
    source: DataSource, kind: str | None = None, *, test_only: bool = False
) -> SampleTable:
    """Return the table of `source` for the task `kind`, without decoding its images."""
    errors = ErrorCollector()
    table = _build_table(source, kind, test_only, errors)
    errors.raise_if_any()
    return table


def read_table(
    source: DataSource, kind: str | None = None, *, test_only: bool = False
) -> SampleTable:
    """Return the table of `source` with every file decoded; raise all errors as one `UserError`."""
    errors = ErrorCollector()
    table = scan_table(source, kind, errors, test_only=test_only)
    errors.raise_if_any()
    return table


def scan_table(
    source: DataSource,
    kind: str | None,
    errors: ErrorCollector,
    *,
    test_only: bool = False,
) -> SampleTable:
    """Return the decoded table of `source`, omitting invalid files and adding them to `errors`."""
    table, statistics = _build_table(source, kind, test_only, errors), LabelStatistics()
    samples = scan_samples(table.samples, statistics, errors)
    statistics.validate_labels(errors, is_full_dataset=not test_only)
    errors.add_messages(_find_label_conflicts(samples))
    table = replace(table, samples=samples, encodings=statistics.describe_encodings())
    if not table.source.classes:  # A list of names may have some that no mask uses.
        table = table.remap_classes(table._list_used_classes() or table.classes)
        errors.add_messages(iter_class_name_errors(table.classes))
    return replace(table, warnings=[*table.warnings, *_find_cross_group_copies(samples)])


def select_test_samples(samples: Sequence[Sample]) -> list[Sample]:
    """Return the `samples` whose split is 'test' or None, falling back to the 'val' split."""
    present = {sample.split for sample in samples if not sample.set_name.startswith(POLYP_FREE)}
    split_names = ("test", None) if present & {"test", None} else ("test", None, "val")
    return [
        sample
        for sample in samples
        if sample.split in split_names[: 2 if sample.set_name.startswith(POLYP_FREE) else 3]
    ]


def _build_table(
    source: DataSource, kind: str | None, test_only: bool, errors: ErrorCollector
) -> SampleTable:
    is_audit = kind is None
    samples, listing = list_samples(source, kind, errors)
    source, kind = listing.source, str(listing.task)
    label_map = None
    if kind == CLASSIFICATION:
        samples = assign_classes(samples, listing)
        errors.add_messages(iter_untrained_label_errors(samples))
    else:
        annotations = (sample.annotation for sample in samples if sample.annotation)
        names = {name for annotation in annotations for name in annotation.names}
        label_map = (
            LabelMap.from_option(source.classes, names)
            if source.classes
            else LabelMap.from_names(names)
        )
        if label_map != LabelMap():
            samples = [replace(sample, label_map=label_map) for sample in samples]
    if test_only:
        samples = select_test_samples(samples)
        if not samples and not errors.messages:
            raise UserError(
                f"{source.root}: has no test split, such as test/ or TestDataset/. To score one "
                "set, name its directory, or mark its rows as test in a manifest."
            )
        if any(sample.split == "val" for sample in samples):
            listing.warnings.append(
                "The data has no test split, so its validation split is scored."
            )
    samples = exclude_unreviewed_samples(samples, listing.warnings, report_only=is_audit)
    labels = tuple(sorted({sample.label for sample in samples if sample.label is not None}))
    classes = label_map.classes if label_map else labels
    return SampleTable(source, kind, classes, samples, warnings=listing.warnings)


def _find_label_conflicts(samples: Iterable[Sample]) -> Iterator[str]:
    first_by_digest: dict[str, Sample] = {}
    for sample in samples:
        if (other := first_by_digest.setdefault(sample.digest, sample)).label != sample.label:
            yield f"{sample.image}: the same image is in another class ({other.image}). Keep one."


def _find_cross_group_copies(samples: Iterable[Sample]) -> Iterator[str]:
    """Yield a warning if an image of `samples` occurs in several groups.

    One shared image, such as a recorder's start screen, can merge all patients into one cluster.
    """
    copies = defaultdict(list)
    for sample in samples:
        if sample.group and sample.split in ("train", None):
            copies[sample.fingerprint or sample.digest].append(sample)
    if cross_group_images := [
        group_copies[0].image
        for group_copies in copies.values()
        if len({s.group for s in group_copies}) > 1
    ]:
        yield (
            f"{len(cross_group_images)} images are in several "
            "groups, which a split must then keep together. "
            "Remove any that is only a blank or a test screen: "
            f"{format_truncated_list(cross_group_images)}"
        )
