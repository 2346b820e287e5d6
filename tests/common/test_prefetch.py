import itertools
import threading
import weakref

import jax
import pytest

from jrl._common.prefetch import background

PATIENCE = 60


def counting(threads):
    threads.append(threading.current_thread())
    yield from itertools.count()


def test_order_is_kept_and_the_end_is_final():
    items = background(range(100), size=3)
    assert list(items) == list(range(100))
    assert list(items) == []


def test_it_runs_ahead_by_its_size_and_no_further():
    taken, leads, filled = [], [], threading.Event()

    def source():
        for i in range(50):
            leads.append(i + 1 - len(taken))
            if i == 2:
                filled.set()
            yield i

    items = background(source(), size=3)
    assert filled.wait(PATIENCE)
    for _ in range(50):
        taken.append(None)
        next(items)
    assert max(leads) == 3


@pytest.mark.parametrize("error", [KeyError("row 2"), KeyboardInterrupt()])
def test_an_error_arrives_in_its_place(error):
    def source():
        yield from (0, 1)
        raise error

    items = background(source(), size=4)
    assert (next(items), next(items)) == (0, 1)
    with pytest.raises(type(error)) as raised:
        next(items)
    assert raised.value is error
    assert raised.traceback[-1].name == "source"
    assert list(items) == []


def test_leaving_a_loop_stops_the_thread():
    threads = []
    for _ in background(counting(threads), size=2):
        break
    threads[0].join(PATIENCE)
    assert not threads[0].is_alive()


def test_closing_releases_the_source_and_what_was_fetched():
    made, closed = [], threading.Event()

    def source():
        try:
            while True:
                item = {len(made)}
                made.append(weakref.ref(item))
                yield item
        finally:
            closed.set()

    with background(source(), size=2) as items:
        next(items)
    assert closed.wait(PATIENCE)
    assert [item() for item in made] == [None] * len(made)
    assert list(items) == []


def test_the_thread_inherits_the_callers_jax_settings():
    with jax.enable_x64(), jax.default_matmul_precision("bfloat16"):
        seen = background(
            ((jax.enable_x64.value, jax.default_matmul_precision.value) for _ in [0]), size=1
        )
    assert list(seen) == [(True, "bfloat16")]


@pytest.mark.parametrize("size", [0, -1, 1.5])
def test_a_bad_size_is_refused(size):
    with pytest.raises(ValueError, match=r"'size' is .*; expected a whole number"):
        background([], size)
