"""Fields of an annotation file that name an image's patient, exam or video."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from enformer_mm.data.group_headings import is_group_heading, normalize_heading

type Identifiers = tuple[tuple[str, str], ...]
"""Pairs of a field name and its value, which is empty if the field is null."""

_SHAPE_GROUP_FIELDS = ("group", "groupid")
"""On a shape, these number the instances within one image."""
_NUMBERED_TAG = re.compile(r"(\D+?)[_ :=#-]*(\d.*)")


def extract_identifiers(fields: Mapping[str, Any]) -> Identifiers:
    """Return the identifiers among an image's `fields`, including those of nested objects."""
    return tuple(dict.fromkeys(_iter_identifiers(fields)))


def extract_shape_identifiers(fields: Mapping[str, Any]) -> Identifiers:
    """Return the non-empty identifiers among a shape's `fields`, except its instance number."""
    return tuple(
        (name, value)
        for name, value in _iter_identifiers(fields)
        if value and normalize_heading(name) not in _SHAPE_GROUP_FIELDS
    )


def partition_tags(tags: Iterable[str]) -> tuple[tuple[str, ...], Identifiers]:
    """Partition `tags` and return (class names, identifiers such as `patient_12`)."""
    class_names, identifiers = [], []
    for tag in dict.fromkeys(tags):
        match = _NUMBERED_TAG.fullmatch(tag)
        if match and extract_shape_identifiers({match[1]: tag}):
            identifiers.append((match[1], tag))
        else:
            class_names.append(tag)
    return tuple(class_names), tuple(identifiers)


def _iter_identifiers(fields: Mapping[str, Any]) -> Iterator[tuple[str, str]]:
    for name, value in fields.items():
        if isinstance(value, dict):
            # {"patient": {"id": 7}} is `patient_id`.
            prefix = f"{name}_" if is_group_heading(name) else ""
            yield from _iter_identifiers({prefix + key: item for key, item in value.items()})
        elif not isinstance(value, bool | list | bytes) and is_group_heading(name):
            yield name, "" if value is None else str(value).strip()
