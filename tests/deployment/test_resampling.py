"""The resizing inside an exported graph, compared with OpenCV's and Pillow's."""

import mmcv
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import make_noise_image

from enformer_mm.deployment.graph import write_graph
from enformer_mm.deployment.resampling import RESAMPLERS, make_size


class ResizeModule(torch.nn.Module):
    def __init__(self, resample):
        super().__init__()
        self.resample, self.example = resample, torch.zeros(1, 50, 60, 3, dtype=torch.uint8)
        self.axes = {"images": ("batch", "height", "width"), "resized": ("batch",)}

    def forward(self, images):
        return self.resample(images, make_size(96, 110))


@pytest.mark.parametrize(("backend", "interpolation"), RESAMPLERS)
def test_exported_resampler_matches_mmcv(tmp_path, backend, interpolation):
    write_graph(ResizeModule(RESAMPLERS[backend, interpolation]), tmp_path / "resize.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "resize.onnx")
    for shape in ((41, 57), (96, 110), (121, 169), (192, 220), (500, 574)):
        image = make_noise_image(0, *shape)
        expected = mmcv.imresize(image, (110, 96), interpolation=interpolation, backend=backend)
        (resized,) = session.run(None, {"images": image[None]})
        max_difference = np.abs(resized[0].astype(int) - expected).max()
        assert max_difference <= ((backend, interpolation) == ("cv2", "bicubic"))
