"""Spread compiled work over the processor's cores."""

import os
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext
from functools import cache

from threadpoolctl import ThreadpoolController

Progress = Callable[[int, int], None] | None

_libraries = cache(ThreadpoolController)  # finding them takes milliseconds


def n_threads() -> int:
    """As many threads as numba is allowed, without the cost of importing it."""
    if "numba" in sys.modules:
        return sys.modules["numba"].get_num_threads()
    from joblib import cpu_count

    return int(os.environ.get("NUMBA_NUM_THREADS") or cpu_count())


def one_blas_thread() -> AbstractContextManager:
    """Keep matrix products on the thread that asks for them.

    BLAS's own threads spin while they wait for work and for each other. Beside ours, or on a busy
    machine, that makes a loop of small products many times slower.
    """
    return _libraries().limit(limits=1, user_api="blas")


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One pool per process: a fork inherits no threads, and new ones are slow to find a core."""
    return ThreadPoolExecutor(os.cpu_count())


def in_threads[Item, Result](
    job: Callable[[Item], Result], items: Sequence[Item], progress: Progress = None
) -> list[Result]:
    """Apply ``job`` to each item, keeping their order. Only the caller's thread reports progress.

    Unlike numba's parallel loops, this can be interrupted, nested and forked. The caller takes
    part, so the work goes on even when the whole pool is busy.
    """
    waiting, reported = enumerate(items), 0
    results: dict[int, Result] = {}

    def report() -> None:
        nonlocal reported
        while progress and reported < len(results):
            reported += 1
            progress(reported, len(items))

    def work(after_each: Callable[[], None]) -> None:
        try:
            for i, item in waiting:
                results[i] = job(item)
                after_each()
        finally:
            list(waiting)  # an error in one thread leaves nothing for the others

    n_others = min(n_threads(), len(items)) - 1 if len(items) > 1 else 0
    with one_blas_thread() if n_others else nullcontext():
        others = [_pool(os.getpid()).submit(work, lambda: None) for _ in range(n_others)]
        try:
            work(report)
        finally:
            for other in others:
                if not other.cancel():
                    other.result()
    report()
    return [results[i] for i in range(len(items))]


def stage(progress: Progress, start: int, stop: int) -> Progress:
    """Report one stage as a stretch of 100."""
    return progress and (lambda done, total: progress(start + (stop - start) * done // total, 100))


def chunks(n_rows: int, most: int) -> list[slice]:
    """Cut rows into equal runs of at most ``most``. The cuts do not depend on the threads."""
    count = -(-n_rows // most)
    return [slice(n_rows * i // count, n_rows * (i + 1) // count) for i in range(count)]
