"""Writing of explanation figures for image files, and the result of `explain`."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from enformer_mm.checkpoints.model import TrainedModel
from enformer_mm.errors import ErrorCollector
from enformer_mm.files.images import read_image, write_image
from enformer_mm.files.inputs import InputFile
from enformer_mm.files.outputs import OutputDirectory, hash_input
from enformer_mm.files.parallel import show_progress
from enformer_mm.inference.settings import require_same_explained_model
from enformer_mm.report.display import Block, Displayable


@dataclass(frozen=True, repr=False)
class Explanations(Displayable):
    """The result of `explain`: the output directory and the path of each figure."""

    directory: Path
    figures: list[Path]

    def get_blocks(self) -> list[Block]:
        """Return a line that names the output directory."""
        return [f"Saved the figures in {self.directory}"]


def write_explanations(
    model: TrainedModel,
    inputs: Sequence[InputFile],
    outputs: OutputDirectory,
    errors: ErrorCollector,
    device: str | None,
) -> Explanations:
    """Write one figure per file in `inputs` to `outputs`, and return the figure paths.

    Add the error of each failed input to `errors`.
    """
    from enformer_mm.inference.explain import Explainer

    explainer, figures = Explainer(model, device), []
    with outputs:
        require_same_explained_model(outputs, model)
        for source in show_progress(inputs, "Explaining", len(inputs)):
            name = f"explanations/{source.name}.png"
            with (
                errors.collect_errors(),
                outputs.stage_files(hash_input(source.path), name) as staging_directory,
            ):
                write_image(
                    staging_directory / name, explainer.render_figure(read_image(source.path))
                )
                figures.append(outputs.directory / name)
    return Explanations(outputs.directory / "explanations", figures)
