"""Refits in a child process, which has a lower priority than scoring, frees its memory and can be killed."""

import multiprocessing
import os
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess

from edge_asd.banks.refit import RefitJob, RefitResult, StepCallback, refit_bank
from edge_asd.config.schema import Config
from edge_asd.errors import EdgeAsdError
from edge_asd.models.loader import open_model
from edge_asd.utils.process import exit_with_parent

# Leaves scoring three quarters of a contended core. With a much higher value, other programs starve the fit.
NICENESS = 5


class RefitProcessError(EdgeAsdError):
    """The child process exited without a result."""


class RefitProcess:
    """Runs one refit at a time, which bounds the memory usage of a daemon with many machines."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: BaseProcess | None = None
        self._closed = False

    def run_refit(self, config: Config, job: RefitJob, on_step: StepCallback) -> RefitResult:
        with self._lock:
            if self._closed:
                raise EdgeAsdError("The service is stopping.")
            context = multiprocessing.get_context("spawn")  # The daemon has threads, so it must not fork.
            connection, child_connection = context.Pipe()
            process = context.Process(target=_run_child, args=(child_connection,), name="refit", daemon=True)
            with connection:
                with child_connection:
                    process.start()
                self._process = process
                try:
                    if self._closed:  # close() ran during start(), and missed this process.
                        process.kill()
                    # Not in `args`: start() blocks forever if the child dies before reading large ones.
                    with suppress(ConnectionError):
                        connection.send((config, job))
                    return self._receive_result(connection, on_step)
                finally:
                    self._process = None
                    process.kill()
                    process.join()

    def close(self) -> None:
        """Kill the running refit, and reject later ones."""
        self._closed = True
        if process := self._process:
            process.kill()

    def _receive_result(self, connection: Connection, on_step: StepCallback) -> RefitResult:
        while True:
            try:
                message = connection.recv()
            except (EOFError, OSError):
                cause = "the service is stopping" if self._closed else "possibly out of memory; see the log"
                raise RefitProcessError(
                    f"The refit process exited without a result ({cause}). Nothing was changed."
                ) from None
            if isinstance(message, RefitResult):
                return message
            if isinstance(message, Exception):
                raise message
            on_step(message)


def _run_child(connection: Connection) -> None:
    """Receive (config, job). Send the progress steps in seconds, then the RefitResult or an exception."""
    os.setsid()  # The terminal's SIGINT and SIGHUP are for the daemon to handle.
    os.nice(NICENESS)
    parent = multiprocessing.parent_process()
    assert parent is not None
    exit_with_parent(parent.sentinel)
    config, job = connection.recv()
    try:
        connection.send(refit_bank(open_model(config), job, connection.send))
    except (EdgeAsdError, OSError) as error:
        connection.send(error)
