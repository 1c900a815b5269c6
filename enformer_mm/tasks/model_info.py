"""The model metadata that is available without running the model."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_

from enformer_mm.data.training_index import TrainingImageIndex
from enformer_mm.errors import UserError
from enformer_mm.tasks.classification import ClassificationTask
from enformer_mm.tasks.segmentation import SegmentationTask
from enformer_mm.tasks.task import Task

TASKS: tuple[type[Task], ...] = (SegmentationTask, ClassificationTask)


def get_task_type(name: str | None) -> type[Task]:
    """Return the task class whose name or OpenMMLab scope is `name`."""
    for task in TASKS:
        if name in (task.type_name, task.scope):
            return task
    raise UserError(f"default_scope={name!r}: a config must be for mmseg or for mmpretrain.")


@dataclass(frozen=True)
class ModelInfo:
    """A model's name, task, input size and index of training images."""

    name: str
    task: Task
    input_size: int | None
    """None if an upstream pipeline determines the size."""
    training_index: TrainingImageIndex
    """The training and validation images of this model and of those it was initialized from."""

    def to_metadata(self) -> dict[str, str]:
        """Return the metadata dict for an exported file, with non-string values JSON-encoded."""
        values: dict[str, object] = {
            "classes": self.task.output_names,
            "input_size": self.input_size,
        }
        # Group hashes are omitted, because brute force recovers a patient id from its hash.
        values |= self.task.settings | replace(self.training_index, groups=frozenset()).to_json()
        if "calibrated" in (provenance := self.task.provenance):
            values["calibrated"] = provenance["calibrated"]
        encoded_values = {
            key: json.dumps(value, separators=(",", ":")) for key, value in values.items()
        }
        return {"name": self.name, "task": self.task.type_name, **encoded_values}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, str]) -> ModelInfo:
        """Create a `ModelInfo` from `metadata`, a dict in the format of `to_metadata`."""
        task = get_task_type(metadata["task"]).from_settings(
            json.loads(metadata["classes"]), metadata
        )
        index_fields = {
            key: json.loads(text) for key, text in metadata.items() if key.startswith("seen")
        }
        return cls(
            metadata["name"],
            task,
            json.loads(metadata["input_size"]),
            TrainingImageIndex.from_json(index_fields),
        )

    @classmethod
    def from_ensemble(cls, members: Sequence[ModelInfo]) -> ModelInfo:
        """Return the merged `ModelInfo` of ensemble `members`, which must have the same classes."""
        first, *others = members
        for other in others:
            if (other.task.type_name, other.task.classes) != (
                first.task.type_name,
                first.task.classes,
            ):
                raise UserError(
                    f"{first.name} and {other.name} cannot be averaged: their classes differ."
                )
        task = first.task.average_settings([other.task for other in others])
        return cls(
            first.name,
            task,
            first.input_size,
            reduce(or_, (member.training_index for member in members)),
        )
