"""Order-preserving parallel maps with bounded memory, and progress bars."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import ThreadPoolExecutor
from importlib import import_module
from importlib.util import find_spec

from enformer_mm.errors import ErrorCollector, UserError


def get_cpu_count() -> int:
    """Return the number of cores that this process may use."""
    return os.process_cpu_count() or 1


def get_io_thread_count() -> int:
    """Return the number of threads for reading or scoring files."""
    return min(get_cpu_count(), 16)


def show_progress[Item](
    items: Iterable[Item], label: str, total: int | None = None
) -> Iterable[Item]:
    """Wrap `items` in a progress bar, shown in a terminal or a notebook after one second."""
    is_notebook = "ipykernel" in sys.modules
    if not (is_notebook or sys.stderr.isatty()):
        return items
    tqdm = import_module("tqdm.auto" if is_notebook and find_spec("ipywidgets") else "tqdm")
    return tqdm.tqdm(items, desc=label, total=total, leave=False, delay=1)


def map_in_parallel[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    thread_count: int,
    prefetch_factor: int = 4,
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`, in order, computed in a thread pool.

    Only `prefetch_factor` items per thread are buffered, so `items` may be infinite. An exception
    from `function` is raised at its item's position and cancels the buffered calls.
    """
    with ThreadPoolExecutor(thread_count) as pool:
        yield from pool.map(function, items, buffersize=prefetch_factor * thread_count)


def map_collecting_errors[Item, Result](
    function: Callable[[Item], Result],
    items: Iterable[Item],
    label: str | None,
    errors: ErrorCollector,
    thread_count: int | None = None,
) -> Iterator[Result]:
    """Yield `function(item)` for each of `items`; add each `UserError` to `errors` instead.

    `label` names the progress bar, and None disables it.
    """

    def call_function(item: Item) -> Result | UserError:
        try:
            return function(item)
        except UserError as error:
            return error

    outcomes: Iterable[Result | UserError] = map_in_parallel(
        call_function, items, thread_count or get_io_thread_count()
    )
    if label is not None:
        outcomes = show_progress(outcomes, label, len(items) if isinstance(items, Sized) else None)
    for outcome in outcomes:
        if isinstance(outcome, UserError):
            errors.add_message(str(outcome))
        else:
            yield outcome
