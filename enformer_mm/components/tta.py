"""Flip test-time augmentation. mmseg's TTA applies the sigmoid twice to one-channel outputs."""

from typing import Any

from mmengine.model import BaseTTAModel

from enformer_mm.postprocessing.resize import FLIPS


class FlipTTA(BaseTTAModel):
    """A test-time augmentation base class for flips. Subclasses implement `merge_preds`."""

    def test_step(self, data: dict[str, Any]) -> list[Any]:
        """Predict each flip of the batch `data` and return one merged data sample per image."""
        predictions_by_flip = []
        for axes in FLIPS:
            flipped = [image.flip(axes) for image in data["inputs"]]
            samples = [sample.clone() for sample in data["data_samples"]]
            predictions_by_flip.append(
                self.module.test_step({"inputs": flipped, "data_samples": samples})
            )
        return self.merge_preds(list(zip(*predictions_by_flip, strict=True)))
