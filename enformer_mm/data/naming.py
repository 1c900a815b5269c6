"""Parsing of the common names for splits, groups, and directories of images and masks."""

import re
from collections.abc import Sequence
from functools import lru_cache

IMAGES, MASKS = "images", "masks"
_SPLIT = r"(?:(?P<train>train(?:ing|val)?)|(?P<val>val(?:id(?:ation)?)?)|(?P<test>test(?:ing)?))"
_SPLIT_NAME = re.compile(rf"{_SPLIT}[_ -]?(?:(?:data)?[_ -]?(?:set)?|20\d\d)", re.IGNORECASE)
_SPLIT_TOKEN = re.compile(rf"(?<![a-z]){_SPLIT}(?![a-z])", re.IGNORECASE)
_LIST_TOKEN = re.compile(r"[_ -]?(list|split|files|names|ids)[_ -]?", re.IGNORECASE)
_PATIENT = re.compile(r"(pt|pat|patient|case|subject)[_ -]?\d.*", re.IGNORECASE)
_GROUP_NAME = re.compile(
    rf"{_PATIENT.pattern}|(p|study|exam|video|vid|clip|seq|sequence|cent(er|re))[_ -]?\d.*"
    r"|\d{4}-?\d\d-?\d\d.*",
    re.IGNORECASE,
)
_ROLES = {
    IMAGES: r"(?:jpeg|png)?images?|imgs?(?:_dir)?|originals?|frames?",
    MASKS: (
        r"masks?|ground[_ -]?truths?|gts?|ann_dir|ann(?:ots?|otations?|s)?|labels?"
        r"|segmentationclass(?:png|aug)?|seg(?:s|mentations?)?(?:[_ -]masks?)?"
    ),
}
_DIRECTORY_PATTERNS = {
    role: re.compile(rf"(?:(.+?)[_ -]|(train|val|test))??(?:{role_pattern})(?:[_ -](.+)|(tr|ts))?")
    for role, role_pattern in _ROLES.items()
}


@lru_cache(maxsize=1024)
def parse_split_name(name: str) -> str | None:
    """Return 'train', 'val' or 'test' if `name` is an alias of that split, or else None."""
    match = _SPLIT_NAME.fullmatch(name.strip())
    return match.lastgroup if match else None


def parse_split_list_name(stem: str) -> str | None:
    """Return the split name for a list file's `stem`, such as train_list, or None if unmatched."""
    return parse_split_name(_LIST_TOKEN.sub("", stem))


def is_group_name(name: str) -> bool:
    """Return whether `name` matches the pattern of a patient ID, a video ID or a date."""
    return bool(_GROUP_NAME.fullmatch(name))


def select_group_directory(directories: Sequence[str]) -> str | None:
    """Return the group name among the nested `directories`, or None if the sequence is empty.

    The outermost name is used, unless it has no digit and another matches a patient ID, as in
    WLI/patient1.
    """
    if directories and not any(map(str.isdigit, directories[0])):
        return next(filter(_PATIENT.fullmatch, directories), directories[0])
    return next(iter(directories), None)


def find_split_in_name(name: str) -> str | None:
    """Return the split in `name`, such as instances_val2017, or None unless exactly one matches."""
    split_names = {match.lastgroup for match in _SPLIT_TOKEN.finditer(name)}
    return split_names.pop() if len(split_names) == 1 else None


@lru_cache(maxsize=1024)
def parse_directory_role(name: str) -> tuple[str | None, str]:
    """Parse the directory `name` into (role, remainder); the role is `IMAGES`, `MASKS` or None.

    For example, train_gt gives (`MASKS`, 'train').
    """
    name = name.lower()
    candidates = [
        (role, "_".join(filter(None, match.groups())))
        for role in (MASKS, IMAGES)
        if (match := _DIRECTORY_PATTERNS[role].fullmatch(name))
    ]
    return min(candidates, key=lambda candidate: bool(candidate[1]), default=(None, name))
