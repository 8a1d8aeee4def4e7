"""Order-preserving parallel execution of offline work.

Workers are new interpreters started by loky. Unlike a fork, that is safe in a process with threads. Unlike
multiprocessing's spawn, it does not import `__main__`, so a calling script needs no `__name__` guard.
"""

from __future__ import annotations

import os
import pickle
import signal
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import BrokenExecutor, Future, ThreadPoolExecutor
from contextlib import closing
from contextvars import ContextVar
from multiprocessing import Pipe, resource_tracker
from multiprocessing.connection import Connection
from typing import Any, Generic, TypeVar

from edge_asd.errors import EdgeAsdError
from edge_asd.utils.process import exit_with_parent

Item = TypeVar("Item")
Result = TypeVar("Result")

# Workers need a second or more for their imports, so a shorter job runs entirely in the caller.
# With 0, the caller waits for the workers and computes no item itself.
WORKER_START_DELAY_S = 0.5
_MAX_PENDING_PER_WORKER = 4  # Bounds the memory of results that the caller has not consumed.
_WORKER_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # By default loky restarts a worker that grows by 300 MB.
}

_in_parallel_task: ContextVar[bool] = ContextVar("in_parallel_task", default=False)
_worker_function: Callable[[Any], Iterable[Any]] | None = None  # Set only in a worker.


def get_core_count(backend: str = "cpu") -> int:
    """Return the number of cores that the caller may use. `taskset` limits it.

    It is 1 inside a parallel task, and for a model on a GPU `backend`, where every worker would need its
    own session.
    """
    if _in_parallel_task.get() or backend != "cpu":
        return 1
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_map(
    function: Callable[[Item], Result], items: Sequence[Item], max_workers: int | None = None
) -> Iterator[Result]:
    """Yield `function(item)` for each item, in order. The conditions of `parallel_flat_map` apply."""
    return parallel_flat_map(lambda item: [function(item)], items, max_workers)


def parallel_flat_map(
    function: Callable[[Item], Iterable[Result]], items: Sequence[Item], max_workers: int | None = None
) -> Iterator[Result]:
    """Yield the elements of `function(item)` for each item, in order.

    With one worker or one item, results are streamed in this process. Otherwise any item may run here or in
    a worker, so `function` (a closure is allowed), the items and the results must be picklable. `function`
    is sent once to each worker. Workers exit when the iterator is closed or this process dies.
    """
    worker_count = min(max_workers or get_core_count(), len(items))
    if worker_count < 2:
        for item in items:
            yield from function(item)
        return
    try:
        with closing(_WorkerPool(function, items, worker_count)) as pool:
            for _ in range(len(items)):
                yield from pool.get_next_results()
    except BrokenExecutor as error:
        raise EdgeAsdError(
            "A worker process was killed. If memory ran out, use fewer cores (taskset)."
        ) from error


def prefetch_items(items: Iterator[Item]) -> Iterator[Item]:
    """Yield `items`, computing the next one in a thread if a second core is available. None ends them."""
    if get_core_count() < 2:
        yield from items
        return
    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(next, items, None)
        while (item := future.result()) is not None:
            future = executor.submit(next, items, None)
            yield item


class _WorkerPool(Generic[Item, Result]):
    """Computes items in the calling thread until the workers, started by a timer thread, are ready."""

    def __init__(
        self, function: Callable[[Item], Iterable[Result]], items: Sequence[Item], worker_count: int
    ) -> None:
        import cloudpickle

        self._function, self._items, self._worker_count = function, items, worker_count
        # Pickled here, so that an unpicklable function fails in short jobs as well as in long ones.
        self._pickled_function = cloudpickle.dumps(function)
        self._watch_reader, self._watch_writer = Pipe(duplex=False)
        self._lock = threading.Lock()  # Guards the attributes below.
        self._executor: Any = None
        self._futures: deque[Future[list[Result]]] = deque()
        self._next_index = 0  # The first item that is neither submitted nor computed here.
        self._is_ready = self._is_closed = False
        self._start_error: Exception | None = None
        self._timer = threading.Timer(WORKER_START_DELAY_S, self._start_workers)
        self._timer.daemon = True
        self._timer.start()

    def get_next_results(self) -> list[Result]:
        if not WORKER_START_DELAY_S:
            self._timer.join()
        with self._lock:
            if self._start_error:
                raise self._start_error
            index, future = self._next_index, None
            if self._is_ready:
                future = self._futures.popleft()
                self._submit_items()
            else:
                self._next_index += 1
        return future.result() if future else _run_task(self._function, self._items[index])

    def close(self) -> None:
        self._timer.cancel()
        with self._lock:
            self._is_closed = True
        if self._executor:
            self._executor.shutdown(kill_workers=True)
        self._timer.join()
        self._watch_reader.close()
        self._watch_writer.close()

    def _start_workers(self) -> None:
        try:
            from loky import ProcessPoolExecutor

            with self._lock:
                if self._is_closed:
                    return
                self._executor = ProcessPoolExecutor(
                    self._worker_count,
                    initializer=_initialize_worker,
                    initargs=(self._pickled_function, self._watch_reader),
                    env=_WORKER_ENVIRONMENT,
                )
            # Workers inherit this thread's signal mask, so only the caller handles Ctrl-C, even during their
            # imports. The resource tracker is started first because starting it unblocks SIGINT.
            resource_tracker.ensure_running()
            signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT})
            self._executor.submit(os.getpid).result()
            with self._lock:
                self._submit_items()
                self._is_ready = True
        except Exception as error:
            with self._lock:
                self._start_error = error

    def _submit_items(self) -> None:
        max_pending = _MAX_PENDING_PER_WORKER * self._worker_count
        while self._next_index < len(self._items) and len(self._futures) < max_pending:
            self._futures.append(self._executor.submit(_run_worker_task, self._items[self._next_index]))
            self._next_index += 1


def _initialize_worker(pickled_function: bytes, watch_reader: Connection) -> None:
    global _worker_function
    exit_with_parent(os.dup(watch_reader.fileno()))
    _worker_function = pickle.loads(pickled_function)


def _run_worker_task(item: Any) -> list[Any]:
    assert _worker_function
    return _run_task(_worker_function, item)


def _run_task(function: Callable[[Item], Iterable[Result]], item: Item) -> list[Result]:
    token = _in_parallel_task.set(True)
    try:
        return list(function(item))
    finally:
        _in_parallel_task.reset(token)
