"""The mapping from the labels in the data to classes."""

import re
import unicodedata
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from functools import lru_cache

from enformer_mm.data.class_names import (
    is_placeholder,
    merge_spellings,
    normalize_class_name,
    strip_punctuation,
)
from enformer_mm.errors import UserError
from enformer_mm.files.mask_values import MaskValue

IGNORE_INDEX = 255
"""The label value of pixels that losses and metrics ignore."""
POLYP, BACKGROUND, IGNORED = "polyp", "background", "ignore"
_RESERVED_NAMES = {
    **dict.fromkeys(("background", "_background_", "__background__", "bg"), BACKGROUND),
    **dict.fromkeys(("ignore", "__ignore__", "_ignore_", "void"), IGNORED),
}
_LABEL_SEPARATOR = re.compile(r"\+(?=\s*[^+\s])")
"""A plus sign with no label after it belongs to the name, as in HP+."""


@dataclass(frozen=True)
class Label:
    """The identity of an annotated region: a name, a mask value, or both."""

    name: str | None = None
    mask_value: MaskValue | None = None

    @property
    def is_class(self) -> bool:
        """Whether this label marks a lesion, as opposed to background or ignored pixels."""
        return self.name is None or self.name.lower() not in _RESERVED_NAMES

    def score_match(self, token: str) -> int:
        """Return the match score of the `--classes` `token` for this label; 0 means no match."""
        if self.name is not None and normalize_class_name(token) == normalize_class_name(self.name):
            return 4 if token == self.name else 3
        return self.mask_value.score_match(token) if self.mask_value else 0


@dataclass(frozen=True)
class LabelMap:
    """The classes, and the rules that assign labels to them."""

    classes: tuple[str, ...] = (POLYP,)
    rules: tuple[tuple[str, str], ...] = ()
    """(token, class) pairs. If empty, each name is a class and unnamed labels are `POLYP`."""
    aliases: tuple[tuple[str, str], ...] = ()
    """(class name in the data, class name in the model) pairs."""

    @classmethod
    def from_option(cls, text: str, labels: Collection[str] = ()) -> LabelMap:
        """Return the label map for the `--classes` value `text`, resolved against `labels`.

        An example of `text` is `a=red+green,b,ignore=255`.
        """
        rules: dict[str, str] = {}
        for rule_text in unicodedata.normalize("NFC", text).split(","):
            name, equals, label_tokens = (
                text_part.strip() for text_part in rule_text.partition("=")
            )
            for token in map(str.strip, _LABEL_SEPARATOR.split(label_tokens) if equals else [name]):
                if not (name and token):
                    raise UserError(
                        f"--classes {text}: write it as CLASS=LABEL,CLASS=LABEL+LABEL, where a "
                        "label is a name, a number or a colour."
                    )
                target = _RESERVED_NAMES.get(name.lower(), name)
                if rules.setdefault(_resolve_label(token, labels), target) != target:
                    raise UserError(f"--classes {text}: {token} is in two classes. Keep one.")
        classes = [name for name in dict.fromkeys(rules.values()) if Label(name).is_class]
        if not 0 < len(classes) < IGNORE_INDEX:
            raise UserError(f"--classes {text}: name from 1 to 254 classes, as in polyp=1.")
        return cls(tuple(classes), tuple(rules.items()))

    @classmethod
    def from_names(cls, names: Iterable[str]) -> LabelMap:
        """Return a label map with a class for each of `names`, merging spelling variants."""
        spellings = merge_spellings(name for name in set(names) if Label(name).is_class)
        if all(map(is_placeholder, spellings)):  # Like the one unnamed label of a mask.
            spellings = dict.fromkeys(spellings, POLYP)
        classes = sorted(set(spellings.values()))
        if len(classes) >= IGNORE_INDEX:
            raise UserError(f"The data has {len(classes)} labels. Pick up to 254 with --classes.")
        aliases = tuple((name, merged) for name, merged in spellings.items() if name != merged)
        return cls(tuple(classes) or (POLYP,), aliases=aliases)

    def get_class(self, label: Label) -> str | None:
        """Return the class of `label`, `BACKGROUND` or `IGNORED`; None if the rules omit it."""
        return _resolve_class(self, label)

    def get_index(self, label: Label) -> int:
        """Return the pixel value of `label`: a 1-based class index, 0, or `IGNORE_INDEX`."""
        name = self.get_class(label)
        if name == IGNORED:
            return IGNORE_INDEX
        return self.classes.index(name) + 1 if name in self.classes else 0


@lru_cache(maxsize=4096)
def _resolve_class(label_map: LabelMap, label: Label) -> str | None:
    token, name = max(
        label_map.rules, key=lambda rule: label.score_match(rule[0]), default=("", "")
    )
    if not (token and label.score_match(token)):
        if label.name is not None and not label.is_class:
            return _RESERVED_NAMES[label.name.lower()]
        if label_map.rules:
            return None
        name = POLYP if label.name is None else label.name
    return dict(label_map.aliases).get(name, name)


def _resolve_label(token: str, labels: Collection[str]) -> str:
    """Return the item of `labels` that equals `token` except for punctuation, else `token`."""
    if normalize_class_name(token) in map(normalize_class_name, labels):
        return token
    similar = (label for label in labels if strip_punctuation(label) == strip_punctuation(token))
    matches = sorted(set(merge_spellings(similar).values()))
    if len(matches) > 1:
        raise UserError(f"--classes: {token} could mean {' or '.join(matches)}. Spell it exactly.")
    return matches[0] if matches else token
