"""Pairing of an image directory with a mask directory."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from enformer_mm.data.layouts.cvat_lists import list_cvat_empty_frames
from enformer_mm.data.layouts.listing import Listing, find_split_directories, get_directory_group
from enformer_mm.data.layouts.sample_paths import count_common_components
from enformer_mm.data.naming import IMAGES, MASKS, parse_directory_role
from enformer_mm.data.samples import Sample
from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.files.directories import find_subdirectory, list_images, pair_files_by_name

_PREFERRED_DIRECTORY_NAMES = (
    "images",
    "image",
    "original",
    "masks",
    "mask",
    "ground truth",
    "segmentationclasspng",
)
_TOKEN = re.compile(r"\d+|[^\W\d_]+|.", re.DOTALL)
_SUN_CLIP = re.compile(r"(case\d+)_\d+")


@dataclass(frozen=True)
class SampleLocation:
    """The set name, split and name prefix of the samples in one directory."""

    set_name: str
    split: str | None = None
    prefix: str = ""
    """The patient directories above images/ and masks/."""


def find_directory_pairs(directory: Path, listing: Listing) -> dict[str, tuple[Path, Path]]:
    """Return a dict from qualifier to the (image, mask) subdirectories of `directory`.

    The qualifier is the directory name without its image or mask keyword, such as 'train' for
    train_images/.
    """
    children_by_role: dict[tuple[str | None, str], list[Path]] = defaultdict(list)
    for child in listing.list_subdirectories(directory):
        role, qualifier = parse_directory_role(child.name)
        children_by_role[role, qualifier].append(child)
    explicit_directories = {
        role: directory / name
        if (directory / name).is_dir()
        else find_subdirectory(directory, [name.lower()])
        for role, name in ((IMAGES, listing.source.images), (MASKS, listing.source.masks))
        if name
    }

    def select_directory(role: str, qualifier: str) -> Path | None:
        if role in explicit_directories:
            return explicit_directories[role]
        # NeoPolyp has train/ beside train_gt/.
        candidates = children_by_role[role, qualifier] or (
            children_by_role[None, qualifier] if role == IMAGES else []
        )
        nonempty_directories = [
            candidate for candidate in candidates if listing.has_images(candidate)
        ]
        preferred_directories = [
            candidate
            for candidate in candidates
            if candidate.name.lower() in _PREFERRED_DIRECTORY_NAMES
        ]
        best_matches = [
            candidate for candidate in preferred_directories if candidate in nonempty_directories
        ] or nonempty_directories
        if len(best_matches) > 1:
            raise UserError(
                f"{directory} has both {best_matches[0].name} and {best_matches[1].name}. Choose "
                f"with --{role}."
            )
        return best_matches[0] if best_matches else None

    qualifiers = (
        [""]
        if explicit_directories
        else sorted({qualifier for role, qualifier in children_by_role if role == MASKS})
    )
    pairs = {
        qualifier: (images, masks)
        for qualifier in qualifiers
        if (images := select_directory(IMAGES, qualifier))
        and (masks := select_directory(MASKS, qualifier))
        and images != masks
        if masks not in listing.tree or listing.has_images(masks)
    }
    return {"": pairs[""]} if "" in pairs else pairs


def read_directory_pair(
    images: Path, masks: Path, location: SampleLocation, listing: Listing
) -> Iterator[Sample]:
    """Yield a sample per image in the directory `images`, with its mask from `masks`.

    Splits may be nested in both directories, as in img_dir/train and ann_dir/train.
    """
    images = _skip_duplicate_directory(images, listing)
    masks = _skip_duplicate_directory(masks, listing)
    splits = {} if location.split else find_split_directories(images)
    mask_splits = find_split_directories(masks) if splits else {}
    if not mask_splits:
        for sample in _iter_paired_samples(images, masks, location, listing):
            first_component, _, remainder = sample.name.removeprefix(location.prefix).partition("/")
            split = next(
                (split for split, path in splits.items() if path.name == first_component), None
            )
            name = location.prefix + remainder
            yield (
                replace(
                    sample,
                    name=name,
                    set_name=first_component,
                    group=_get_case_group(name),
                    split=split,
                )
                if split
                else sample
            )
    for split in (split for split in splits if split in mask_splits):
        split_location = SampleLocation(splits[split].name, split, location.prefix)
        yield from _iter_paired_samples(splits[split], mask_splits[split], split_location, listing)


def _iter_paired_samples(
    image_directory: Path, mask_directory: Path, location: SampleLocation, listing: Listing
) -> Iterator[Sample]:
    errors = listing.errors
    images = list_images(image_directory, errors)
    masks, unpaired_masks = pair_files_by_name(images, list_images(mask_directory, errors))
    if not masks and (
        fallback := _pair_without_prefixes(images, list_images(mask_directory, ErrorCollector()))
    ):
        masks, unpaired_masks = fallback
    errors.add_messages(
        f"{path}: a mask with no image in {image_directory}." for path in unpaired_masks
    )
    # VOC's images serve several tasks, so only some have a mask.
    is_mask_optional = mask_directory.name.lower().startswith("segmentationclass")
    empty_frames = list_cvat_empty_frames(mask_directory) if is_mask_optional else set()
    for stem, image in images.items():
        if stem in masks or stem in empty_frames:
            name, mask = (
                location.prefix + stem,
                listing.get_mask_file(masks[stem]) if stem in masks else None,
            )
            yield Sample(
                name, location.set_name, image, mask, None, _get_case_group(name), location.split
            )
        elif not is_mask_optional:
            errors.add_message(
                f"{image}: no mask in {mask_directory}. If it has no polyp, give it an empty "
                "mask, or move it to the --negatives directory."
            )


def _pair_without_prefixes(
    images: dict[str, Path], masks: dict[str, Path]
) -> tuple[dict[str, Path], list[Path]] | None:
    """Pair `images` with `masks` after stripping the common prefix and suffix of their names.

    Return (mask paths keyed by image name, unpaired mask paths), or None unless most files are
    paired. For example, scope_01 matches mask_01, and Original/1 matches Truth/1.
    """
    image_keys, mask_keys = _strip_common_affixes(images), _strip_common_affixes(masks)
    masks_by_key, unpaired_masks = pair_files_by_name(
        image_keys, {key: masks[name] for key, name in mask_keys.items()}
    )
    if 2 * len(masks_by_key) <= max(len(images), len(masks), 2):
        return None
    return {image_keys[key]: path for key, path in masks_by_key.items()}, unpaired_masks


def _strip_common_affixes(names: Collection[str]) -> dict[str, str]:
    """Return a dict from stripped name to original name, removing the affixes common to `names`.

    Digits are kept, so that the masks of patient1 are never paired with the images of patient2.
    """
    tokens = [_TOKEN.findall(name) for name in names]

    def count_common_tokens(rows: list[list[str]]) -> int:
        common_prefix = rows[0][: count_common_components(row[:-1] for row in rows)] if rows else []
        return next(
            (index for index, token in enumerate(common_prefix) if token.isdecimal()),
            len(common_prefix),
        )

    start = count_common_tokens(tokens)
    end = count_common_tokens([row[start:][::-1] for row in tokens])
    return {
        "".join(row[start : len(row) - end]): name for row, name in zip(tokens, names, strict=True)
    }


def _skip_duplicate_directory(directory: Path, listing: Listing) -> Path:
    """Return the only child of `directory` if it has the same name, or else `directory`.

    Extracting an archive often creates a duplicate directory level, as in images/images/.
    """
    nested_directory = directory / directory.name
    return (
        nested_directory
        if listing.list_subdirectories(directory) == [nested_directory]
        and not listing.tree.get(directory)
        else directory
    )


def _get_case_group(name: str) -> str | None:
    """Return the directory group of the sample `name`, merging the clips of a SUN-SEG case."""
    group = get_directory_group(name)
    return clip[1] if group and (clip := _SUN_CLIP.fullmatch(group)) else group
