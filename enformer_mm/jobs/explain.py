"""The `explain` command."""

from collections.abc import Sequence

from enformer_mm.checkpoints.model import ModelName, open_model
from enformer_mm.configuration.options import PathName, expand_paths
from enformer_mm.errors import ErrorCollector
from enformer_mm.files.inputs import find_inputs
from enformer_mm.files.outputs import OutputDirectory
from enformer_mm.inference.explanation_job import Explanations, write_explanations
from enformer_mm.process import suppress_library_side_effects


@suppress_library_side_effects()
def explain(
    model: ModelName,
    inputs: PathName | Sequence[PathName],
    *,
    out: PathName,
    device: str | None = None,
) -> Explanations:
    """Render each branch's feature maps, and Grad-CAM, for images or directories of them.

    Args:
        model: A MODEL with PyTorch weights.
        inputs: Image files or directories.
        out: The output directory. It must not hold figures of another model.
        device: 'cpu', 'cuda' or 'cuda:N'. By default a GPU if there is one.

    Returns:
        The `directory` of the figures, and their paths in `figures`.
    """
    errors, paths = ErrorCollector(), expand_paths(inputs)
    if not (sources := find_inputs(paths, errors)):
        errors.raise_if_any()
    trained_model, outputs = (
        open_model(model).require_trained_model("explain"),
        OutputDirectory(out, *paths),
    )
    result = write_explanations(trained_model, sources, outputs, errors, device)
    errors.raise_if_any()
    return result
