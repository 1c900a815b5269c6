"""Figures saved as PNG. matplotlib is imported lazily, because its import is slow."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from enformer_mm.files.atomic import replace_atomically


def draw_curves(history: Sequence[Mapping[str, float]], best_metric: str, path: Path) -> None:
    """Plot the loss and `best_metric` per epoch, for training and validation, to `path`."""
    panels = {
        "Loss": {"training": "loss", "validation": f"{best_metric.rpartition('/')[0]}/loss"},
        best_metric: {"training": "accuracy", "validation": best_metric},
    }
    with _create_figure(path, 9, 3.4) as figure:
        for axes, (title, lines) in zip(figure.subplots(1, 2), panels.items(), strict=True):
            for colour, (label, key) in enumerate(lines.items()):
                if points := [(entry["epoch"], entry[key]) for entry in history if key in entry]:
                    axes.plot(*zip(*points, strict=True), ".-", color=f"C{colour}", label=label)
                    axes.legend(frameon=False)
            axes.set(title=title, xlabel="Epoch")
            axes.locator_params(axis="x", integer=True)
            axes.grid(alpha=0.3)


def draw_confusion_matrix(
    matrix: Sequence[Sequence[int]], classes: Sequence[str], path: Path
) -> None:
    """Plot `matrix`, with a row per true class and colours normalized per row, to `path`."""
    counts = np.array(matrix)
    row_fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    figure_size = min(3.5 + 0.5 * len(classes), 30)
    with _create_figure(path, figure_size, figure_size) as figure:
        axes = figure.subplots()
        axes.imshow(row_fractions, cmap="Blues", vmin=0, vmax=1)
        axes.set_xticks(range(len(classes)), classes, rotation=40, ha="right", parse_math=False)
        axes.set_yticks(range(len(classes)), classes, parse_math=False)
        axes.set(xlabel="Predicted", ylabel="True")
        for row, column in np.argwhere(counts):
            colour = "white" if row_fractions[row, column] > 0.6 else "black"
            axes.text(column, row, counts[row, column], ha="center", va="center", color=colour)


@contextmanager
def _create_figure(path: Path, width: float, height: float) -> Iterator[Any]:
    """Yield a matplotlib figure of `width` × `height` inches, and save it to `path` on exit."""
    from matplotlib.figure import Figure

    figure = Figure((width, height), layout="constrained")
    yield figure
    with replace_atomically(path) as temporary_path:
        figure.savefig(temporary_path, format="png", dpi=120)
