from contextlib import closing

import pytest

from pgcidl.reporting.threads import in_threads


def test_results_and_errors_come_in_order():
    results = in_threads(lambda number: 12 // number, [1, 2, 3, 0, 4])
    assert [next(results) for _ in range(3)] == [12, 6, 4]
    with pytest.raises(ZeroDivisionError):
        next(results)


def test_stopping_early_leaves_most_items_undone():
    done = []
    with closing(in_threads(done.append, range(1000))) as results:
        next(results)
    assert len(done) < 20
