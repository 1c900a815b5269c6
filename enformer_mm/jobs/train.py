"""The `train` job."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from enformer_mm.configuration.options import ConfigOptions, PathName, parse_dataset_options
from enformer_mm.engine.process_group import LaunchOptions
from enformer_mm.process import suppress_library_side_effects
from enformer_mm.report.run import Run


@suppress_library_side_effects()
def train(
    config: PathName | None = None,
    *,
    start_from: PathName | None = None,
    data: PathName | None = None,
    work_dir: PathName | None = None,
    resume: bool = False,
    epochs: int | None = None,
    steps: int | None = None,
    seed: int | None = None,
    size: int | None = None,
    accumulate: int | None = None,
    pretrained: PathName | Sequence[PathName] | None = None,
    no_pretrained: bool = False,
    freeze_encoders: bool = False,
    end_to_end: bool = False,
    drop_test_copies: bool = False,
    amp: bool = False,
    cfg_options: ConfigOptions | None = None,
    device: str | None = None,
    processes: int = 1,
    launcher: str = "none",
    **data_options: Any,
) -> Run:
    """Train a model, fine-tune one, or resume a run.

    Args:
        config: A config file, or the name of a shipped config.
        start_from: A MODEL to fine-tune on a short schedule, in place of `config`.
        data: The dataset. By default the config's.
        work_dir: The run directory. By default work_dirs/NAME.
        resume: Continue the run in `work_dir` with its saved settings.
        epochs: The number of epochs.
        steps: End each epoch after this many steps, for a trial run.
        seed: The random seed.
        size: The input size, a multiple of 32.
        accumulate: The number of batches over which each step accumulates gradients.
        pretrained: Local weight files, one per pretrained encoder.
        no_pretrained: Start from random weights.
        freeze_encoders: Keep the weights of the encoders fixed.
        end_to_end: Train GastroFuse-Net in one stage.
        drop_test_copies: Exclude training images that are copies of test images.
        amp: Train in mixed precision.
        cfg_options: Config values by their dotted keys.
        device: 'cpu', 'cuda' or 'cuda:N'. By default a GPU, if there is one.
        processes: The number of processes to start on this node.
        launcher: 'none', or the external launcher that started the processes: 'pytorch' or 'slurm'.
        **data_options: `images`, `masks`, `negatives`, `group_by`, `classes`, `split_seed` and
            `allow_group_overlap`.

    Returns:
        The run, with its directory and the history of its epochs.
    """
    from enformer_mm.configuration.overrides import ConfigOverrides
    from enformer_mm.engine.run_config import resolve_training_config
    from enformer_mm.engine.worker import launch_training

    launch_options = LaunchOptions(device, processes, launcher)
    overrides = ConfigOverrides(
        epochs=epochs,
        steps=steps,
        seed=seed,
        accumulate=accumulate,
        size=size,
        pretrained=pretrained,
        no_pretrained=no_pretrained,
        freeze_encoders=freeze_encoders,
        end_to_end=end_to_end,
        drop_test_copies=drop_test_copies,
        amp=amp,
        cfg_options=cfg_options,
        dataset=parse_dataset_options(data, data_options),
    )
    plan = resolve_training_config(
        config, start_from, work_dir, overrides, launch_options, resume=resume
    )
    return Run(Path(plan.cfg.work_dir), "Trained", launch_training(plan))
