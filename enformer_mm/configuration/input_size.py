"""The input size of a config: the side length to which `ResizeFrame` resizes each frame."""

from mmengine.config import Config

from enformer_mm.compat.input_size import InputSize, iter_pipeline_steps, propagate_input_size
from enformer_mm.configuration.pipelines import has_square_resize
from enformer_mm.errors import UserError

_SIZE_DIVISOR = 32
_MAX_SIZE = 4096


def get_input_size(cfg: Config) -> int | None:
    """Return the `ResizeFrame` size in pixels in `cfg`'s test pipeline, or None if it has none."""
    steps = iter_pipeline_steps(cfg.get("test_dataloader"))
    return next((step["size"] for step in steps if step.get("type") == "ResizeFrame"), None)


def require_input_size(cfg: Config) -> int:
    """Return `cfg`'s input size in pixels, or raise a `UserError` if it has no square resize."""
    if not ((size := get_input_size(cfg)) and has_square_resize(cfg)):
        raise UserError(f"{cfg.name}: its test pipeline must only load and use ResizeFrame.")
    return size


def resolve_input_size(cfg: Config) -> None:
    """Propagate `cfg.input_size` to the `size` of the pipeline steps, in place.

    Steps that specify the same size as a literal, as in configs before version 0.4, are included.
    """
    propagate_input_size(cfg)
    if size := get_input_size(cfg):
        cfg.input_size = int(size)
        for step in iter_pipeline_steps(cfg):
            if step.get("size") == size:
                step["size"] = InputSize(size)


def set_input_size(cfg: Config, size: int) -> None:
    """Validate `size`, and set it in `cfg` and in each pipeline step that inherits it."""
    if size not in range(_SIZE_DIVISOR, _MAX_SIZE + 1, _SIZE_DIVISOR):
        raise UserError(
            f"--size {size}: the input size must be a multiple of {_SIZE_DIVISOR}, such as 224 or "
            f"352, and at most {_MAX_SIZE}."
        )
    if get_input_size(cfg) is None:
        raise UserError("--size needs a config whose pipelines resize with ResizeFrame.")
    cfg.input_size = int(size)
    propagate_input_size(cfg)
