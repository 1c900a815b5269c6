"""Comparison of class names: spelling variants, placeholders and probable typos."""

import re
import unicodedata
from collections.abc import Iterable, Iterator
from functools import lru_cache
from itertools import combinations
from os.path import commonprefix

UNLABELED = "unlabeled"
"""The normalized name of every placeholder, and the `--classes` token that selects them."""

_SEPARATOR = re.compile(r"(?<=[^\W_])[\s_-]+(?=[^\W\d_])|(?<=[^\W\d_])[\s_-]+(?=\d)")
"""Matches word separators, except a leading or trailing sign (HP-) and a range (1-2)."""
_PLACEHOLDER = re.compile(
    r"[\s_?.-]*(nolabels?|unlabell?ed|notlabell?ed|untagged|unannotated|unsorted|unassigned"
    r"|undefined|null|nan|#?n/a|<na>|todo|tbd)?[\s_?.-]*"
)
_TOKEN = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+|\S")
_MIN_TYPO_LENGTH = 5
"""Shorter words that differ by one letter are usually distinct classes: Ip and Is, SSA and TSA."""
_MAX_COMPARED_NAMES = 254


@lru_cache(maxsize=4096)
def normalize_class_name(name: str) -> str:
    """Return a comparison key for `name` that ignores case and word separators."""
    key = _SEPARATOR.sub("", unicodedata.normalize("NFC", name).strip().casefold())
    return UNLABELED if _PLACEHOLDER.fullmatch(key) else key


def is_placeholder(name: str) -> bool:
    """Return whether `name` is a placeholder for a missing label, such as CVAT's no_label."""
    return normalize_class_name(name) == UNLABELED


def strip_punctuation(name: str) -> str:
    """Return the alphanumeric characters of the normalized `name`, or `name` if there are none.

    `--classes` cannot express some punctuation characters.
    """
    return "".join(filter(str.isalnum, normalize_class_name(name))) or name


def merge_spellings(names: Iterable[str]) -> dict[str, str]:
    """Return a dict that maps each of `names` to its canonical spelling."""
    sorted_names = sorted(set(names))
    spellings = {normalize_class_name(name): name for name in sorted_names}
    return {name: spellings[normalize_class_name(name)] for name in sorted_names}


def find_probable_typos(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Yield the pairs of `names` that differ by a single-character edit in one long token."""
    tokens_by_name = {name: [token.casefold() for token in _TOKEN.findall(name)] for name in names}
    if len(tokens_by_name) > _MAX_COMPARED_NAMES:  # The comparison is quadratic.
        return
    for first, second in combinations(tokens_by_name, 2):
        if len(tokens_by_name[first]) == len(tokens_by_name[second]):
            pairs = zip(tokens_by_name[first], tokens_by_name[second], strict=True)
            differing_pairs = [pair for pair in pairs if pair[0] != pair[1]]
            if len(differing_pairs) == 1 and _is_typo(*differing_pairs[0]):
                yield first, second


def _is_typo(first: str, second: str) -> bool:
    """Return whether `first` and `second` differ by a single edit that indicates a typo.

    An edit is an insertion, a deletion, a substitution or a transposition.
    """
    if max(len(first), len(second)) < _MIN_TYPO_LENGTH:
        return False
    start = len(commonprefix([first, second]))  # noqa: RUF071 - words, not paths
    first, second = first[start:], second[start:]
    if len(first) == len(second) == 1 or {first, second} == {"", "i"}:
        return False  # The last letter often enumerates: gradea and gradeb, typei and typeii.
    is_transposed = first[:2] == second[1::-1] and first[2:] == second[2:]
    return is_transposed or first[1:] in (second, second[1:]) or first == second[1:]
