"""Rules that rename the keys of published state dicts to this package's.

Rules apply in order. An empty replacement drops the weight.
"""

import re
from collections.abc import Callable

type Rule = tuple[str, str | Callable[[re.Match[str]], str]]


def _format_pvt_key(stage: int, component: str, suffix: str) -> str:
    """Return timm's key for `component` ('patch_embed', 'block' or 'norm') of PVTv2 `stage`."""
    prefix = "encoders.0.model"
    if component == "patch_embed":
        module = f"stages_{stage}.downsample" if stage else "patch_embed"
        return f"{prefix}.{module}.{suffix}"
    module = "blocks" if component == "block" else component
    return f"{prefix}.stages_{stage}.{module}.{suffix}".replace("dwconv.dwconv", "dwconv")


def _rename_flattened_pvt_key(match: re.Match[str]) -> str:
    """Return timm's key for `match`, a key of a PVTv2 flattened to three modules per stage."""
    stage, component = divmod(int(match[1]), 3)
    return _format_pvt_key(stage, ("patch_embed", "block", "norm")[component], match[2])


_SHARED_RULES: list[Rule] = [
    (r"^TB\.backbone\.(\d+)\.(.*)", _rename_flattened_pvt_key),
    (r"^TB\.model\.", "encoders.0.model.model."),
    (r"^FCB\.model\.", "encoders.1.model."),
    (r"^FCB\.enc_blocks\.(\d+)(\.0)?\.", r"encoders.1.steps.\1."),
    (r"^decoder\.mlp\.(\d)\.3\.", lambda m: f"decode_head.fusion.resize.{int(m[1]) - 1}."),
    (r"^decoder\.mlp\.", "decode_head.fusion.merge."),
    (r"^decoder\.fuse\.", "decode_head.fusion.fuse."),
    (r"^PH\.2\.", "decode_head.conv_seg."),
    (r"^PH\.", "decode_head.blocks."),
    (r"in_layers\.0", "norm1"),
    (r"in_layers\.2", "conv1"),
    (r"out_layers\.0", "norm2"),
    (r"out_layers\.2", "conv2"),
]
_ENFORMER_RULES: list[Rule] = [
    (r"^TB\.LE\.", "decoders.0.emphasis."),
    (r"^TB\.SFA\.", "decoders.0.aggregation."),
    (r"^FCB\.middle_block\.", "decoders.1.bottom."),
    (r"^FCB\.dec_blocks\.(\d+)\.1\.1\.", r"decoders.1.steps.\1.2."),
    (r"^FCB\.dec_blocks\.", "decoders.1.steps."),
    (r"^LE1\.", "decode_head.fusion.refine."),
    (r"^LE2\.(\d)", lambda m: f"decode_head.fusion.refine.{4 + int(m[1])}"),
    *_SHARED_RULES,
]
_LITE_RULES: list[Rule] = [
    (r"^FCB\.middle_block\..*", ""),  # Unused in the forward pass.
    (r"^TB\.LE\.", "decode_head.fusion.refine."),
    (r"^FCB\.LE\.(\d)", lambda m: f"decode_head.fusion.refine.{4 + int(m[1])}"),
    *_SHARED_RULES,
]
_CONV_BN_RULES: list[Rule] = [
    (r"(^decode_head.*)\.conv\.", r"\1.0."),
    (r"(^decode_head.*)\.bn\.", r"\1.1."),
]
_PARTIAL_DECODER_RULES: list[Rule] = [
    (r"^(agg1|CFM)\.conv_upsample(\d)", lambda m: f"decode_head.decoder.lift.{int(m[2]) - 1}"),
    (r"^(agg1|CFM)\.conv_concat(\d)", lambda m: f"decode_head.decoder.join.{int(m[2]) - 2}"),
    (r"^(agg1|CFM)\.conv4", "decode_head.decoder.out"),
]
_PRANET_RULES: list[Rule] = [
    (r"^resnet\.fc\..*", ""),  # The ImageNet classifier.
    (r"^resnet\.", "encoders.0.model."),
    (r"^rfb(\d)_1", lambda m: f"decode_head.fields.{int(m[1]) - 2}"),
    (r"\.branch(\d)", r".branches.\1"),
    (r"\.conv_cat", ".join"),
    (r"\.conv_res", ".skip"),
    (r"^agg1\.conv5", "decode_head.conv_seg"),
    (r"^ra(\d)_conv(\d)", lambda m: f"decode_head.corrections.{int(m[1]) - 2}.{int(m[2]) - 1}"),
    *_PARTIAL_DECODER_RULES,
    *_CONV_BN_RULES,
]
_POLYP_PVT_RULES: list[Rule] = [
    (
        r"^backbone\.(patch_embed|block|norm)(\d)\.(.*)",
        lambda m: _format_pvt_key(int(m[2]) - 1, m[1], m[3]),
    ),
    (r"^Translayer2_0", "decode_head.reduce.0"),
    (r"^Translayer(\d)_1", lambda m: f"decode_head.reduce.{int(m[1]) - 1}"),
    *_PARTIAL_DECODER_RULES,
    *_CONV_BN_RULES,
    (r"^ca\.", "decode_head.attention.0."),
    (r"^sa\.conv1", "decode_head.attention.1.conv"),
    (r"^SAM\.conv_", "decode_head.aggregation."),
    (r"^SAM\.gcn\.conv1", "decode_head.aggregation.mix_nodes"),
    (r"^SAM\.gcn\.conv2", "decode_head.aggregation.mix_channels"),
    (r"^out_SAM", "decode_head.conv_seg"),
    (r"^out_CFM", "decode_head.coarse_seg"),
]

RENAME_RULES: dict[str, list[Rule]] = {
    "enformer": _ENFORMER_RULES,
    "fcbformer": _ENFORMER_RULES,
    "pranet": _PRANET_RULES,
    "polyp_pvt": _POLYP_PVT_RULES,
    **{f"enformer_lite_{size}": _LITE_RULES for size in ("mini", "small", "medium", "large")},
}
