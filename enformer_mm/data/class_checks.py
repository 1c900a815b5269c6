"""Checks that the data's classes are the intended ones, and that training has all of them."""

import shlex
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from enformer_mm.data.class_names import (
    UNLABELED,
    find_probable_typos,
    is_placeholder,
    merge_spellings,
)
from enformer_mm.data.label_map import Label, LabelMap
from enformer_mm.data.layouts.listing import Listing
from enformer_mm.data.samples import Sample
from enformer_mm.errors import UserError, format_truncated_list


def assign_classes(samples: list[Sample], listing: Listing) -> list[Sample]:
    """Return `samples` with their labels mapped to classes, applying `--classes` if it is set.

    Classification has no background class, so unlabelled samples are dropped with a warning.
    """
    labels, option = sorted({str(sample.label) for sample in samples}), listing.source.classes
    if option:
        label_map = LabelMap.from_option(option, labels)
        resolved_classes = {label: label_map.get_class(Label(label)) or label for label in labels}
        classes = {
            label: name for label, name in resolved_classes.items() if name in label_map.classes
        }
        if absent_classes := [name for name in label_map.classes if name not in classes.values()]:
            raise UserError(
                f"--classes {option}: nothing is in {', '.join(absent_classes)}. "
                f"The data's labels are {', '.join(labels)}."
            )
        if dropped_labels := [label for label in labels if label not in classes]:
            listing.warnings.append(
                f"Not using {format_truncated_list(dropped_labels, 20)}, "
                "which --classes leaves out."
            )
    else:
        classes = merge_spellings(label for label in labels if not is_placeholder(label))
        if dropped_labels := [label for label in labels if label not in classes]:
            if not classes:
                raise UserError(
                    f"{listing.root}: no image has a class, only "
                    f"{format_truncated_list(dropped_labels)}."
                )
            count = sum(sample.label not in classes for sample in samples)
            listing.warnings.append(
                f"Not using {count} images labelled "
                f"{format_truncated_list(dropped_labels)}, which marks "
                "a missing label. If it is a class, list all the classes in --classes."
            )
    return [replace(s, label=classes[s.label]) for s in samples if s.label in classes]


def iter_class_name_errors(classes: Sequence[str]) -> Iterator[str]:
    """Yield an error message for each of `classes` that is a probable placeholder or typo."""
    label_tokens = {name: _format_label(name) for name in classes}

    def format_option(merged: Mapping[str, str]) -> str:
        members = defaultdict(list)
        for name, token in label_tokens.items():
            members[label_tokens[merged.get(name, name)]].append(token)
        entries = (
            name if group == [name] else f"{name}={'+'.join(group)}"
            for name, group in members.items()
        )
        return f"--classes {shlex.quote(','.join(entries))}"

    named_classes = [name for name in classes if not is_placeholder(name)]
    for name in filter(is_placeholder, classes) if named_classes else ():
        yield (
            f"Some outlines have the placeholder label {name!r}, beside "
            f"{format_truncated_list(named_classes)}. Label them, or give their class, as in "
            f"{format_option({name: named_classes[0]})}"
        )
    for first, second in find_probable_typos(named_classes):
        yield (
            f"The classes {first} and {second} are nearly identical, so one may be misspelt. "
            f"Merge them with {format_option({second: first})} or keep them apart with "
            f"{format_option({})}"
        )
    if "NA" in classes and len(classes) > 1:
        yield (
            "The class NA may mark a missing label, as it does in R. Keep it with "
            f"{format_option({})} or leave it out of that list."
        )


def iter_untrained_label_errors(samples: Sequence[Sample]) -> Iterator[str]:
    """Yield an error message for each set in `samples` with a label absent from training data."""
    training_classes = {str(sample.label) for sample in samples if sample.split in ("train", None)}
    by_set = defaultdict(set)
    for sample in samples:
        by_set[sample.set_name].add(str(sample.label))
    for name, labels in by_set.items():
        if training_classes and labels - training_classes:
            yield (
                f"The classes differ: {name} has {', '.join(sorted(labels))}, but the training "
                f"data has {', '.join(sorted(training_classes))}. Give them the same names, or use "
                "--classes."
            )


def require_trained_classes(split: Mapping[str, Sequence[Sample]]) -> None:
    """Raise `UserError` if a held-out sample of `split` has a class absent from training data."""
    training_classes = {name for sample in split["train"] for name in get_present_classes(sample)}
    for sample in (*split["val"], *split["test"]):
        if untrained_classes := [
            name for name in get_present_classes(sample) if name not in training_classes
        ]:
            path = sample.annotation.path if sample.annotation else sample.image
            raise UserError(
                f"{path}: has the class {untrained_classes[0]}, "
                "which no training image has (they have "
                f"{format_truncated_list(sorted(training_classes), 20)}). "
                "Correct the label, add training "
                "images of that class, or merge or omit it with --classes."
            )


def get_present_classes(sample: Sample) -> list[str]:
    """Return the class names of `sample`: its label, or the classes with a nonzero mask area."""
    if sample.label is not None:
        return [sample.label]
    pairs = zip(sample.label_map.classes, sample.class_areas, strict=False)
    return [name for name, area_fraction in pairs if area_fraction]


def _format_label(name: str) -> str:
    """Return the `--classes` token that selects the label `name`."""
    if is_placeholder(name):
        return UNLABELED
    stem = name.rstrip("+")
    return stem.translate(str.maketrans(",=+", "   ")) + name[len(stem) :]
