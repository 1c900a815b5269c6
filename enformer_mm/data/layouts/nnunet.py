"""The nnU-Net raw layout: imagesTr/ and labelsTr/, imagesTs/ and labelsTs/, and dataset.json."""

import re

from enformer_mm.data.layouts.listing import Listing
from enformer_mm.data.samples import Sample
from enformer_mm.errors import UserError
from enformer_mm.files.directories import list_images

_CHANNEL = re.compile(r"(.+)_(\d{4})")


def read_nnunet(listing: Listing) -> list[Sample] | None:
    """Return the 2D nnU-Net samples in `listing`, or None if the layout does not match."""
    root, errors = listing.root, listing.errors
    if not {root / "imagesTr", root / "labelsTr"} <= listing.tree.keys():
        return None
    if not listing.has_images(root / "imagesTr"):
        raise UserError(
            f"{root}: contains volumes, such as NIfTI. Only 2D images are read, as PNG or TIFF."
        )
    samples = []
    has_test = listing.has_images(root / "labelsTs")
    for suffix, split in (("Tr", "train"), ("Ts", "test")) if has_test else [("Tr", None)]:
        masks = list_images(root / f"labels{suffix}", errors)
        for stem, image in list_images(root / f"images{suffix}", errors).items():
            case, channel = match.groups() if (match := _CHANNEL.fullmatch(stem)) else (stem, "0")
            if int(channel):
                errors.add_message(f"{image}: a second channel. Save each case as one RGB image.")
            elif case in masks:
                mask = listing.get_mask_file(masks.pop(case))
                samples.append(
                    Sample(case, split or listing.get_set_name(root), image, mask, split=split)
                )
        errors.add_messages(
            f"{path}: a mask with no image in images{suffix}." for path in masks.values()
        )
    return samples
