"""Write the mean training mask as every prediction map, as an image-independent baseline.

python benchmarks/mean_mask.py DATA MAPS && enformer score MAPS DATA
"""

import sys
from pathlib import Path

import cv2
import numpy as np

from enformer_mm.data.source import DataSource
from enformer_mm.data.splits import split_table
from enformer_mm.data.table import read_table
from enformer_mm.files.images import write_image
from enformer_mm.postprocessing.resize import quantize_probabilities, resize_mask

split = split_table(read_table(DataSource(sys.argv[1])))
mean = np.mean([resize_mask(s.read_labels(), 352) for s in split["train"]], axis=0)
for sample in split["test"]:
    # Stretched, since the mean itself hardly reaches the threshold of 0.5 anywhere.
    levels = quantize_probabilities(cv2.resize(mean / mean.max(), sample.size[::-1]))
    write_image(Path(sys.argv[2], sample.set_name, f"{sample.name}.png"), levels)
