"""The `convert` command as a Python function."""

from pathlib import Path
from typing import Any

from enformer_mm.checkpoints.runs import RunDirectory
from enformer_mm.configuration.options import PathName, parse_dataset_options
from enformer_mm.files.outputs import require_outside
from enformer_mm.files.shipped import find_config
from enformer_mm.process import suppress_library_side_effects
from enformer_mm.report.run import Run


@suppress_library_side_effects()
def convert(
    checkpoint: PathName,
    *,
    out: PathName,
    config: PathName | None = None,
    data: PathName | None = None,
    size: int | None = None,
    **data_options: Any,
) -> Run:
    """Convert an mmseg, mmpretrain or published checkpoint to a run directory.

    Args:
        checkpoint: The checkpoint file to convert.
        out: The run directory to create.
        config: The training config of `checkpoint`. Not required for a published EnFormer,
            FCBFormer, PraNet or Polyp-PVT checkpoint.
        data: The training dataset of `checkpoint`, whose images `test` then excludes. Defaults to
            the config's training dataset, if it exists locally.
        size: Replace the config's pipelines by a square resize to this side length, in pixels.
        data_options: Options for reading `data`, as in `train`.

    Returns:
        The converted run, with an empty history.
    """
    run, options = RunDirectory(Path(out).expanduser()), parse_dataset_options(data, data_options)
    run.validate_conversion_target()
    require_outside(run.path, data, options.get("negatives"))
    from enformer_mm.checkpoints import external
    from enformer_mm.checkpoints.checkpoint import Checkpoint
    from enformer_mm.configuration.conversion import force_square_resize
    from enformer_mm.inference.model_check import verify_model_inference

    path = Path(checkpoint).expanduser()
    if config:
        config_path = find_config(Path(config).expanduser())
        model, training_data = external.open_model_with_config(path, config_path, options)
    else:
        from enformer_mm.seg.published import convert_published_checkpoint

        cfg, weights = convert_published_checkpoint(Checkpoint.from_file(path).weights, path)
        model, training_data = external.open_model_with_weights(path, cfg, weights, options)
    if size is not None:
        force_square_resize(model.config, model.info.task, size)
    verify_model_inference(model)
    external.write_converted_run(run, model, training_data)
    return Run(run.path, f"Converted {model.config.name}", [])
