"""Order, laziness and error handling of the parallel maps."""

from contextlib import closing
from itertools import count, islice

from enformer_mm.errors import ErrorCollector, UserError
from enformer_mm.files.parallel import map_collecting_errors, map_in_parallel


def test_map_in_parallel_bounds_prefetch_of_infinite_iterable():
    numbers = count()
    with closing(map_in_parallel(str, numbers, thread_count=2, prefetch_factor=3)) as results:
        assert list(islice(results, 4)) == ["0", "1", "2", "3"]
    assert next(numbers) == 4 + 2 * 3


def test_map_collecting_errors_continues_after_user_error():
    def require_even(number):
        if number % 2:
            raise UserError(f"{number} is odd")
        return number

    errors = ErrorCollector()
    assert list(map_collecting_errors(require_even, iter(range(5)), "Test", errors)) == [0, 2, 4]
    assert errors.messages == ["1 is odd", "3 is odd"]
