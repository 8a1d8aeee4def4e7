"""Turns an uncaught exception in any thread into a service failure, so that systemd restarts it."""

import logging
import threading

from edge_asd.errors import EdgeAsdError

log = logging.getLogger(__name__)


class ThreadFailureMonitor:
    """A context manager that records the uncaught exceptions of all threads, those of libraries included."""

    def __init__(self) -> None:
        self._failure: EdgeAsdError | None = None

    def __enter__(self) -> "ThreadFailureMonitor":
        self._previous_hook, threading.excepthook = threading.excepthook, self._record_failure
        return self

    def __exit__(self, *_: object) -> None:
        threading.excepthook = self._previous_hook

    def raise_if_failed(self) -> None:
        if self._failure:
            raise self._failure

    def _record_failure(self, arguments: threading.ExceptHookArgs) -> None:
        error, thread_name = arguments.exc_value, arguments.thread and arguments.thread.name
        if isinstance(error, EdgeAsdError):  # It carries its message and exit status.
            self._failure = error
        else:
            log.error("Thread %s failed", thread_name, exc_info=error)
            self._failure = EdgeAsdError(f"The service stops: thread {thread_name!r} failed with {error!r}")
