"""The evaluation loop for images: any model's predictions, scored by its task."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import batched
from pathlib import Path
from typing import Any

from enformer_mm.data.samples import Sample
from enformer_mm.errors import ErrorCollector
from enformer_mm.files.images import read_image
from enformer_mm.files.parallel import get_io_thread_count, show_progress
from enformer_mm.inference.predictor import Predictor
from enformer_mm.tasks.task import Prediction


def score_samples(
    predictor: Predictor, samples: Sequence[Sample], output_directory: Path | None = None
) -> list[Any]:
    """Run `predictor` on `samples`, and return one row of scores per sample.

    The read, prediction and scoring stages run sequentially, each on all CPU cores. With concurrent
    stages, the network's threads would block at each layer on a preempted thread.
    """

    def score_result(result: tuple[tuple[Sample, Any], Prediction]) -> Any:
        (sample, _), prediction = result
        return predictor.task.score_sample(sample, prediction, output_directory)

    errors, thread_count = ErrorCollector(), get_io_thread_count()
    rows: list[Any] = []
    chunk_size = predictor.batch_size * -(-4 * thread_count // predictor.batch_size)
    chunks = batched(show_progress(samples, "Testing", len(samples)), chunk_size, strict=False)
    with ThreadPoolExecutor(thread_count) as pool:
        for chunk in chunks:
            futures = [(sample, pool.submit(read_image, sample.image)) for sample in chunk]
            loaded_samples = []
            for sample, future in futures:
                with errors.collect_errors():
                    loaded_samples.append((sample, future.result()))
            results = list(predictor.stream_items(loaded_samples, lambda pair: pair[1]))
            rows += pool.map(score_result, results)
    errors.raise_if_any()
    return rows
