"""Jobs in threads: in order, and in step."""

import threading
import time
from collections import Counter
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from pgcidl.compute.threads import in_step, in_threads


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


any_jobs = st.lists(st.lists(st.sets(st.integers(0, 9)), max_size=3), min_size=1, max_size=5)


def reading(*passes):
    return lambda read: [list(read(sorted(keys))) for keys in passes]


@given(jobs=any_jobs, workers=st.integers(1, 3))
def test_each_job_gets_what_it_asks_for_and_a_pass_loads_an_item_once(jobs, workers):
    loads = Counter()

    def load(key):
        loads[key] += 1
        return -key

    ended = dict(in_step([reading(*passes) for passes in jobs], load, workers))
    for number, passes in enumerate(jobs):
        assert ended[number].result() == [[-key for key in sorted(keys)] for keys in passes]
    real = [[keys for keys in passes if keys] for passes in jobs]
    unions = [set().union(*(own[n] for own in real if n < len(own))) for n in range(3)]
    assert loads == Counter(key for keys in unions for key in keys)


def test_no_more_jobs_work_at_once_than_there_are_workers():
    working = []
    counts = []

    def job(read):
        for _ in read(range(5)):
            working.append(None)
            time.sleep(0.001)
            counts.append(len(working))
            working.pop()

    list(in_step([job] * 6, str, 2))
    assert len(counts) == 30
    assert max(counts) <= 2


def test_a_job_that_fails_within_a_pass_does_not_hold_up_the_others():
    def failing(read):
        next(read(range(20)))
        raise ValueError("broken")

    ended = dict(in_step([failing, reading(range(20), range(3))], int, 1))
    assert str(ended[0].exception()) == "broken"
    assert ended[1].result() == [list(range(20)), [0, 1, 2]]


@pytest.mark.parametrize("error", [KeyboardInterrupt, OSError])
def test_an_error_in_loading_ends_every_thread(error):
    def load(key):
        if key == 7:
            raise error
        return key

    before = threading.active_count()
    with pytest.raises(error):
        list(in_step([reading(range(20))] * 4, load, 2))
    assert threading.active_count() == before
