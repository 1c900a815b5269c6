"""Quantization of a float32 ONNX graph to int8."""

import logging
from collections.abc import Callable, Iterator
from itertools import compress, islice
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from onnxruntime.quantization import CalibrationDataReader, QuantFormat, QuantType

from enformer_mm.deployment.float32_lowering import MIN_CONV_CHANNELS

MAX_INPUT_RANGE = 100
"""The limit on a layer's input range, in standard deviations. Beyond it, most values share only a
few of the 256 quantization levels."""
InputFeeds = Iterator[dict[str, np.ndarray]]


class _CalibrationReader(CalibrationDataReader):
    def __init__(self, feeds: InputFeeds) -> None:
        self.feeds = feeds

    def get_next(self) -> dict[str, np.ndarray] | None:
        """Return the next dict of input arrays, or None if `feeds` is exhausted."""
        return next(self.feeds, None)


def quantize_graph(
    path: Path, make_feeds: Callable[[], InputFeeds], *, has_vnni: bool | None = None
) -> None:
    """Quantize the graph at `path` in place.

    Convolutions are calibrated statically on `make_feeds()`; MatMul nodes are quantized
    dynamically. Without VNNI, sums of signed 8-bit weights can overflow, so `has_vnni` selects the
    weight format. True: signed 8-bit. None (unknown CPU): 7-bit, which doubles the MatMul error.
    False: 7-bit for convolutions, and slower unsigned 8-bit for MatMul.
    """
    graph, float32_layers = onnx.load(path).graph, _find_outlier_layers(path, make_feeds())
    shapes = {tensor.name: tensor.dims for tensor in graph.initializer}
    convolution_names = [
        node.name
        for node in graph.node
        if node.op_type == "Conv" and min(shapes.get(node.input[1], [0])[:2]) >= MIN_CONV_CHANNELS
    ]
    logging.disable(logging.WARNING)  # The quantizer recommends preprocessing that gains nothing.
    try:
        quantization.quantize_static(
            path,
            path,
            _CalibrationReader(make_feeds()),
            QuantFormat.QOperator,
            op_types_to_quantize=["Conv"],
            nodes_to_quantize=convolution_names,
            per_channel=True,
            reduce_range=not has_vnni,
            activation_type=QuantType.QUInt8,
        )
        quantization.quantize_dynamic(
            path,
            path,
            ["MatMul"],
            per_channel=True,
            reduce_range=has_vnni is None,
            weight_type=QuantType.QUInt8 if has_vnni is False else QuantType.QInt8,
            nodes_to_exclude=float32_layers,
        )
    finally:
        logging.disable(logging.NOTSET)


def _find_outlier_layers(path: Path, feeds: InputFeeds) -> list[str]:
    """Return the names of the MatMul nodes whose input range on `feeds` exceeds `MAX_INPUT_RANGE`.

    These nodes are excluded from quantization. In a ViT, outlier tokens cause such input ranges.
    """
    model = onnx.load(path)
    weight_names = {tensor.name for tensor in model.graph.initializer}
    layers = [
        node
        for node in model.graph.node
        if node.op_type == "MatMul" and node.input[1] in weight_names
    ]
    if not (input_names := sorted({layer.input[0] for layer in layers})):
        return []
    model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in input_names)
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), None, ["CPUExecutionProvider"]
    )
    has_outliers = [
        [np.ptp(x) > MAX_INPUT_RANGE * x.std() for x in session.run(input_names, feed)]
        for feed in islice(feeds, 4)
    ]
    outlier_inputs = set(compress(input_names, np.any(has_outliers, axis=0)))
    return [layer.name for layer in layers if layer.input[0] in outlier_inputs]
