"""Benchmark dataset listing: python benchmarks/data.py SCRATCH [COUNT]

Lists COUNT samples in each of several layouts, each in a new process. The images are hard links to
one file, since listing decodes almost none.
"""

import json
import os
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np

from enformer_mm.data.source import DataSource
from enformer_mm.data.table import list_table
from enformer_mm.files.images import write_image

POLYGON = (20 + 10 * np.random.default_rng(0).random((30, 2))).round(2)


def write_layouts(root: Path, count: int) -> dict[str, Path]:
    layouts = {
        name: root / name for name in ("directories", "manifest.csv", "coco", "yolo", "labelme")
    }
    if layouts["manifest.csv"].exists():
        return layouts
    names = [f"p{n // 500}/{n}" for n in range(count)]

    def create_links(pattern: str, contents: Path) -> None:
        for n, name in enumerate(names):
            path = root / pattern.format(name)
            if n % 500 == 0:  # A file may have only so many links.
                path.parent.mkdir(parents=True, exist_ok=True)
                first = path
                first.write_bytes(contents.read_bytes())
            else:
                os.link(first, path)

    write_image(image := root / "image.png", np.zeros((48, 48), np.uint8))
    (text := root / "labels").write_text("0 " + " ".join(map(str, POLYGON.ravel() / 48)))
    (shapes := root / "shapes").write_text(
        json.dumps({"shapes": [{"label": "polyp", "points": POLYGON.tolist()}]})
    )
    for layout in ("directories", "yolo", "labelme", "coco"):
        create_links(layout + "/images/{}.png", image)
    create_links("directories/masks/{}.png", image)
    create_links("yolo/labels/{}.txt", text)
    create_links("labelme/images/{}.json", shapes)
    outline = {"category_id": 1, "segmentation": [POLYGON.ravel().tolist()]}
    coco = {
        "images": [{"id": n, "file_name": f"{name}.png"} for n, name in enumerate(names)],
        "annotations": [{"image_id": n, **outline} for n in range(count)],
        "categories": [{"id": 1, "name": "polyp"}],
    }
    (root / "coco/instances.json").write_text(json.dumps(coco))
    rows = (f"directories/images/{name}.png,directories/masks/{name}.png\n" for name in names)
    (root / "manifest.csv").write_text("image,mask\n" + "".join(rows))
    return layouts


def measure_listing(data: Path) -> str:
    start = time.perf_counter()
    table = list_table(DataSource(str(data)))
    seconds = time.perf_counter() - start
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return f"{len(table.samples)} samples in {seconds:.1f} s and {peak:.0f} MiB"


def run_in_new_process(function, *arguments):
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


if __name__ == "__main__":
    count = int(sys.argv[2]) if len(sys.argv) > 2 else 100_000
    for name, data in run_in_new_process(write_layouts, Path(sys.argv[1]), count).items():
        print(f"{name}: {run_in_new_process(measure_listing, data)}")
