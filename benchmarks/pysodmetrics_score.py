"""The benchmark columns with PySODMetrics, as its README shows: MAPS MASKS."""

import sys
from pathlib import Path

import cv2
import py_sod_metrics as sod

maps, masks = map(Path, sys.argv[1:])
options = {"with_dynamic": True, "with_adaptive": False}
overlap = sod.FmeasureV2({"mDice": sod.DICEHandler(**options), "mIoU": sod.IOUHandler(**options)})
metrics = [overlap, sod.WeightedFmeasure(), sod.Smeasure(), sod.Emeasure(), sod.MAE()]
for path in sorted(masks.iterdir()):
    prediction, mask = cv2.imread(str(maps / path.name), 0), cv2.imread(str(path), 0)
    for metric in metrics:
        metric.step(pred=prediction, gt=mask)
print([metric.get_results() for metric in metrics])
