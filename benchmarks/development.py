"""The development figures of docs/polyp-v1.md, with 95% intervals.

    python benchmarks/development.py STILLS POLYP_FREE UNMASKED VIDEO MODEL...

STILLS has images and masks, POLYP_FREE a directory of frames per video, and UNMASKED polyp frames.
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import enformer_mm as em
from enformer_mm.errors import ErrorCollector
from enformer_mm.files.directories import list_images
from enformer_mm.report.tables import Table, format_interval, format_score
from enformer_mm.scoring.intervals import estimate_mean
from enformer_mm.scoring.small_samples import PROPORTION


def measure_flag_rate(predictor: em.Predictor, directory: str) -> str:
    """Format the positive rate of `predictor` on `directory`, with a per-video bootstrap CI."""
    frames = list_images(Path(directory), ErrorCollector())
    flags = np.array(
        [bool(prediction.polyps) for prediction in predictor.stream(frames.values())], float
    )
    videos = [name.rpartition("/")[0] for name in frames]
    rate, interval = estimate_mean(flags, videos, score_range=PROPORTION)
    return f"{format_score(rate)} ({format_interval(interval)})"


def measure_model(model: str) -> dict[str, str]:
    with TemporaryDirectory() as out:
        scores = em.test(model, data=image_dataset, classes="polyp=red+green", out=out)
    (summary,) = scores.sets.values()
    column = {
        f"Stills: {label}": (
            f"{format_score(scores[key])} ({format_interval(scores['intervals'][key])})"
        )
        for label, scores, key in (
            ("mDice", summary, "mDice"),
            ("Dice of the delivered mask", summary, "Dice"),
            ("that Dice, for masks under 2%", summary["by_size"]["under 2%"], "Dice"),
            ("polyps found", summary, "lesion_recall"),
            ("detections that are polyps", summary, "lesion_precision"),
        )
    }
    predictor = em.Predictor(model)
    video_flags = [bool(prediction.polyps) for prediction in predictor.video(video)]
    return column | {
        "Polyp-free frames flagged": measure_flag_rate(predictor, polyp_free),
        "Polyp frames flagged": measure_flag_rate(predictor, unmasked),
        "Video: frames flagged": f"{sum(video_flags)} of {len(video_flags)}",
    }


image_dataset, polyp_free, unmasked, video, *models = sys.argv[1:]
columns = [measure_model(model) for model in models]
rows = [[label, *(column[label] for column in columns)] for label in columns[0]]
print(Table(["", *(Path(model).stem for model in models)], rows).to_markdown())
