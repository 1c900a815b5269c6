"""Shipped networks with fewer blocks and channels, which still contain every type of layer."""

from mmengine.config import Config
from networks import build_network

from enformer_mm.files.shipped import find_config

_NARROW_CB = dict(widths=(8, 8, 8, 8, 16, 16), groups=4)
_ENCODER_OPTIONS = {
    # The first stage has two blocks that share position encodings. The last stage is wider than
    # the limit of `TokenMajorAttention`.
    "enformer_lite_mini": [
        dict(serial_depths=(2, 1, 1, 1), embed_dims=(32, 32, 64, 160), mlp_ratios=(1,) * 4),
        _NARROW_CB,
    ],
    "enformer_fast": [
        dict(depth=3, embed_dim=48, out_indices=(0, 1, 2)),
        dict(layers=(1, 1, 1, 1), channels=(16, 16, 32, 32)),
    ],
    "enformer": [
        dict(model_name="pvt_v2_b0", depths=(1, 1, 1, 1)),
        dict(widths=(32, 32, 32, 32, 64, 64)),
    ],
}


def build_reduced_network(name, **overrides):
    """Build the shipped config `name`, with smaller modules if it is in `_ENCODER_OPTIONS`."""
    if name in _ENCODER_OPTIONS:
        model = Config.fromfile(find_config(name)).to_dict()["model"]
        pairs = zip(model["encoders"], _ENCODER_OPTIONS[name], strict=True)
        overrides["encoders"] = [encoder | options for encoder, options in pairs]
        head = dict(channels=16, groups=4, fusion=dict(type="FusionDecoder", groups=4))
        overrides["decode_head"] = head | model["decode_head"]
    return build_network(name, **overrides)
