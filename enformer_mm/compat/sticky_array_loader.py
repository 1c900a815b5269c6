"""A patch that lets mmseg's array loader read paths too, under the 'enformer' backend.

Given one array, `inference_model` replaces its loader permanently, and then fails on paths.
"""

from mmseg.datasets.transforms import LoadImageFromNDArray

from enformer_mm.compat.image_decoder import add_backend

add_backend(LoadImageFromNDArray)
