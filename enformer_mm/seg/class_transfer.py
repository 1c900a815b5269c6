"""Transfer of a segmentor's classification layers from one class list to another."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class ClassTransfer:
    """A mapping of per-class weight rows from `source_classes` to `target_classes`.

    If both lists have several classes, a class in both keeps its row. Each other target class gets
    the mean of the unmatched source rows, or of all rows if none is unmatched. With one source
    class, the target classes have equal probabilities that sum to the source probability.
    """

    source_classes: Sequence[str]
    target_classes: Sequence[str]

    def transfer_rows(self, tensor: Tensor, row_count: int, *, relative: bool) -> Tensor:
        """Convert `tensor`, one row per source class, to `row_count` rows for the target classes.

        Input and output may each have a leading background row. Set `relative` if the layer's
        output depends only on differences between rows: a removed background row is then subtracted
        from the class rows.
        """
        has_background = len(tensor) > len(self.source_classes)
        background = tensor[:1] if has_background else torch.zeros_like(tensor[:1])
        source_rows = tensor[-len(self.source_classes) :]
        target_rows = torch.stack(
            [
                source_rows[source_indices].mean(dim=0)
                for source_indices, _ in self._map_source_classes()
            ]
        )
        if row_count > len(self.target_classes):
            return torch.cat([background, target_rows])
        return target_rows - background if relative else target_rows

    def compute_logit_shifts(self) -> Tensor:
        """Return a logit offset per target class that preserves the total lesion probability."""
        return torch.tensor([math.log(fraction) for _, fraction in self._map_source_classes()])

    def _map_source_classes(self) -> list[tuple[list[int], float]]:
        """Return a (source indices to average, probability fraction) pair per target class."""
        match_by_name = min(len(self.source_classes), len(self.target_classes)) > 1
        retained_indices = {
            name: self.source_classes.index(name)
            for name in self.target_classes
            if match_by_name and name in self.source_classes
        }
        all_indices, added_count = (
            list(range(len(self.source_classes))),
            len(self.target_classes) - len(retained_indices),
        )
        if unmatched_indices := [
            index for index in all_indices if index not in retained_indices.values()
        ]:
            fallback = unmatched_indices, len(unmatched_indices) / max(added_count, 1)
        else:
            fallback = all_indices, 1 / len(self.target_classes)
        return [
            ([retained_indices[name]], 1.0) if name in retained_indices else fallback
            for name in self.target_classes
        ]
