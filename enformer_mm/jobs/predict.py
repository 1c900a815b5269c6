"""The `predict` command."""

from collections.abc import Sequence

from enformer_mm.checkpoints.model import ModelName
from enformer_mm.configuration.options import PathName, expand_paths, wrap_in_list
from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.files.inputs import find_inputs
from enformer_mm.files.outputs import OutputDirectory
from enformer_mm.inference.prediction_job import Predictions, predict_inputs
from enformer_mm.inference.predictor import Predictor
from enformer_mm.inference.proposals import ProposalOptions, Proposals, write_proposals
from enformer_mm.inference.settings import require_same_settings
from enformer_mm.inference.streaming import DEFAULT_SMOOTHING_SECONDS, VideoOptions
from enformer_mm.process import suppress_library_side_effects, tune_allocator


@suppress_library_side_effects()
def predict(
    model: ModelName,
    inputs: PathName | Sequence[PathName],
    *,
    out: PathName,
    also: Sequence[ModelName] = (),
    tta: bool = False,
    crop: bool | None = None,
    smooth: float = DEFAULT_SMOOTHING_SECONDS,
    overlay: bool = True,
    redact: bool = True,
    format: str | None = None,
    every: float | None = None,
    batch_size: int | None = None,
    amp: bool = False,
    compile: bool = False,
    threshold: float | None = None,
    min_area: float | None = None,
    min_confidence: float | None = None,
    device: str | None = None,
) -> Predictions | Proposals:
    """Segment or classify images, directories and videos, and save the results in `out`.

    If some inputs fail, the others' results are saved before `UserError` names them.

    Args:
        also: Additional models, whose predictions are averaged with those of `model`.
        crop: Crop to the endoscope's field of view. By default only a segmentor's videos are
            cropped.
        smooth: In videos, the window in seconds over which a frame's `finding` is smoothed.
        overlay: Write a copy of each video with its findings drawn on it.
        redact: Blank everything outside the field of view in the images and videos that are
            written. Text inside the field of view stays.
        format: 'coco', 'labelme' or 'yolo': write polygon annotations in that format instead.
        every: With `format`, the seconds between the frames sampled from a video. By default 1.

    Returns:
        The output `directory`, the images' `rows` and each video's result in `videos`. With
        `format`, the annotations' `directory` and their `rows`, by descending uncertainty.
    """
    tune_allocator()
    errors, paths = ErrorCollector(), expand_paths(inputs)
    options = VideoOptions(smooth, overlay, redact)
    proposal_options = ProposalOptions.from_arguments(format, every, redact)
    if not (sources := find_inputs(paths, errors)):
        errors.raise_if_any()
        raise UserError("`inputs` is empty. Name at least one image, video or directory.")
    outputs = OutputDirectory(out, *paths)
    predictor = Predictor(
        [model, *wrap_in_list(also)],
        device,
        tta=tta,
        crop=crop,
        batch_size=batch_size,
        amp=amp,
        compile=compile,
        threshold=threshold,
        min_area=min_area,
        min_confidence=min_confidence,
    )
    input_types = {"videos" if source.is_video else "images" for source in sources}
    with outputs:
        result_types = ["annotations"] if proposal_options else sorted(input_types)
        require_same_settings(outputs, predictor, options, result_types)
        result = (
            write_proposals(predictor, sources, outputs, errors, proposal_options)
            if proposal_options
            else predict_inputs(predictor, sources, outputs, errors, options)
        )
    try:
        errors.raise_if_any()
    except UserError as error:
        raise UserError(f"{error}\n{result}".strip()) from None
    return result
