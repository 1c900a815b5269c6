import numpy as np
import onnx
import onnxruntime
import pytest
from helpers import make_noise_image
from onnx.numpy_helper import from_array

from enformer_mm.deployment.quantization import quantize_graph

TWO_LAYER_GRAPH = """
<ir_version: 8, opset_import: ["" : 17]>
tokens (uint8[1, 256, 256, 3] images)
=> (float[1, 256, 256, 8] regular, float[1, 256, 256, 8] outlier) {
    pixels = Cast<to = 1>(images)
    regular = MatMul(pixels, first)
    scaled = Mul(pixels, gains)
    outlier = MatMul(scaled, second)
}
"""


@pytest.mark.parametrize(("has_vnni", "tolerance"), [(None, 4), (False, 1.5)])
def test_quantization_keeps_layer_with_outlier_in_float32(tmp_path, has_vnni, tolerance):
    """Check that `quantize_graph` keeps the layer with an outlier in float32.

    `tolerance` is half a quantization step for each of 3 weights.
    """
    image, gains = make_noise_image(0, 256, 256), np.ones((256, 256, 1), np.float32)
    gains[0, 0] = 1000
    first_weights, second_weights = np.random.default_rng(0).random((2, 3, 8), np.float32)
    model = onnx.parser.parse_model(TWO_LAYER_GRAPH)
    for node in model.graph.node:
        node.name = f"to_{node.output[0]}"
    model.graph.initializer.extend(
        [
            from_array(first_weights, "first"),
            from_array(second_weights, "second"),
            from_array(gains, "gains"),
        ]
    )
    onnx.save(model, path := tmp_path / "a.onnx")

    quantize_graph(path, lambda: iter([{"images": image[None]}]), has_vnni=has_vnni)

    regular, outlier = onnxruntime.InferenceSession(path).run(None, {"images": image[None]})
    np.testing.assert_allclose(outlier[0], image * gains @ second_weights, rtol=1e-5)
    np.testing.assert_allclose(regular[0], image @ first_weights, atol=tolerance)
    assert [node.op_type for node in onnx.load(path).graph.node].count("MatMulInteger") == 1
