"""The `demo` job: training and testing on synthetic data."""

import logging
from dataclasses import dataclass
from pathlib import Path

from enformer_mm.configuration.options import PathName
from enformer_mm.data.synthetic import draw_polyp_set, generate_class_dataset
from enformer_mm.errors import UserError
from enformer_mm.files.outputs import iter_numbered_paths
from enformer_mm.jobs.test import test
from enformer_mm.jobs.train import train
from enformer_mm.process import suppress_library_side_effects
from enformer_mm.report.display import Block, Displayable
from enformer_mm.report.results import Scores

_DATASET_NAMES = {"seg": "polyps", "cls": "findings"}
_log = logging.getLogger(__name__)


@dataclass(frozen=True, repr=False)
class Demo(Displayable):
    """The test scores of the demo's segmentor and classifier."""

    segmentation: Scores
    classification: Scores

    def get_blocks(self) -> list[Block]:
        """Return the display blocks of both `Scores`, followed by suggested next commands."""
        return [
            *self.segmentation.get_blocks(),
            *self.classification.get_blocks(),
            "Those scores are on drawings, and say nothing about real frames. Next, with your own "
            "images and masks:\n"
            "  enformer check DATA\n"
            "  enformer train --from polyp-v1 --data DATA --work-dir RUN\n"
            "  enformer test RUN --data DATA",
        ]


@suppress_library_side_effects()
def demo(*, out: PathName | None = None, device: str | None = None) -> Demo:
    """Generate small synthetic datasets, then train and test a segmentor and a classifier offline.

    Args:
        out: The output directory. By default the first unused of demo, demo-2 and so on.
        device: cpu, cuda or cuda:N. By default a GPU if there is one.

    Returns:
        The scores of both models.
    """
    unused_paths = (path for path in iter_numbered_paths(Path("demo")) if not path.exists())
    directory = Path(out or next(unused_paths)).expanduser()
    if existing_names := [
        name for name in (*_DATASET_NAMES, *_DATASET_NAMES.values()) if (directory / name).exists()
    ]:
        raise UserError(f"{directory / existing_names[0]} exists already. Choose another --out.")
    draw_polyp_set(directory / _DATASET_NAMES["seg"], 240)
    generate_class_dataset(directory / _DATASET_NAMES["cls"], 60)
    scores = []
    for name, dataset_name in _DATASET_NAMES.items():
        _log.info(f"Training demo_{name} on {directory / dataset_name}")
        run = train(
            f"demo_{name}", data=directory / dataset_name, work_dir=directory / name, device=device
        )
        scores.append(test(run, device=device))
    return Demo(*scores)
