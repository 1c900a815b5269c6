"""Weight interpolation, which limits catastrophic forgetting in fine-tuning without negatives."""

from collections.abc import Sequence
from typing import Any

from mmengine.config import Config
from mmengine.hooks import Hook

from enformer_mm.checkpoints.checkpoint import Checkpoint
from enformer_mm.checkpoints.weights import StateDict
from enformer_mm.configuration.lookup import get_config_value
from enformer_mm.configuration.runner_settings import has_ema_hook
from enformer_mm.data.samples import Sample

DEFAULT_COEFFICIENT = 0.5
MIN_POLYP_FREE_FRACTION = 0.05
"""With fewer polyp-free training frames than this, fine-tuning interpolates by default."""
_CHECKPOINT_KEY = "interpolation"


def select_interpolation_coefficient(
    cfg: Config, initial_checkpoint: Checkpoint, train_samples: Sequence[Sample]
) -> float:
    """Return the coefficient of `initial_checkpoint`'s weights, or 0 to disable interpolation.

    The coefficient is `cfg.initial_weight_share` if set; the default depends on `cfg` and
    `train_samples`.
    """
    if (configured_coefficient := cfg.get("initial_weight_share")) is not None:
        return configured_coefficient
    has_presence_gate = get_config_value(cfg, "model.decode_head.presence_index") is not None
    if not (cfg.get("finetune") and has_presence_gate) or has_ema_hook(cfg):
        return 0
    classes = get_config_value(cfg, "train_dataloader.dataset.metainfo.classes") or ()
    polyp_free_count = sum(not sample.polyp_area for sample in train_samples)
    lacks_negatives = polyp_free_count < MIN_POLYP_FREE_FRACTION * len(train_samples)
    return (
        DEFAULT_COEFFICIENT
        if lacks_negatives and list(classes) == initial_checkpoint.classes
        else 0
    )


def get_stored_coefficient(last_checkpoint: Checkpoint) -> float:
    """Return the interpolation coefficient stored in `last_checkpoint`, or 0 if it has none."""
    return last_checkpoint.contents.get(_CHECKPOINT_KEY, {}).get("initial_share", 0)


class WeightInterpolationHook(Hook):
    """A hook that validates and saves a weighted mean of the initial and the trained weights.

    The optimizer updates only the trained weights.

    Args:
        initial_coefficient: The coefficient of the initial weights in the mean, from 0 to 1.
    """

    def __init__(self, initial_coefficient: float) -> None:
        self.initial_coefficient = initial_coefficient
        self._initial_weights: StateDict = {}
        self._trained_weights: StateDict = {}

    def before_train(self, runner: Any) -> None:
        self._initial_weights = self._initial_weights or _copy_weights(runner.network)

    def before_val_epoch(self, runner: Any) -> None:
        self._trained_weights = _copy_weights(runner.network)
        runner.network.load_state_dict(self._interpolate_weights(self._trained_weights))

    def after_val_epoch(self, runner: Any, metrics: dict[str, float] | None = None) -> None:
        runner.network.load_state_dict(self._trained_weights)
        self._trained_weights = {}

    def before_save_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        trained_weights = checkpoint["state_dict"]
        checkpoint["state_dict"] = self._interpolate_weights(trained_weights)
        checkpoint[_CHECKPOINT_KEY] = {
            "initial_share": self.initial_coefficient,
            "initial": self._initial_weights,
            "trained": trained_weights,
        }

    def after_load_checkpoint(self, runner: Any, checkpoint: dict[str, Any]) -> None:
        if runner.is_resuming:
            self._initial_weights = checkpoint[_CHECKPOINT_KEY]["initial"]
            checkpoint["state_dict"] = checkpoint[_CHECKPOINT_KEY]["trained"]

    def _interpolate_weights(self, trained_weights: StateDict) -> StateDict:
        """Return the weighted mean of `trained_weights` and the initial weights, on the CPU.

        Integer buffers keep their trained values.
        """
        return {
            key: weight.cpu().lerp(self._initial_weights[key], self.initial_coefficient)
            if weight.is_floating_point()
            else weight
            for key, weight in trained_weights.items()
        }


def _copy_weights(network: Any) -> StateDict:
    """Return a copy of `network`'s parameters and buffers on the CPU."""
    return {key: weight.to("cpu", copy=True) for key, weight in network.state_dict().items()}
