"""Lifetime of child processes."""

import os
import threading


def exit_with_parent(descriptor: int = 0) -> None:
    """Start a thread that terminates this process when `descriptor` becomes readable.

    descriptor: the read end of a pipe whose write end only the parent holds; stdin by default. It reaches
        EOF however the parent exits, SIGKILL included.
    """

    def wait_for_eof() -> None:
        os.read(descriptor, 1)
        os._exit(1)

    threading.Thread(target=wait_for_eof, name="parent watcher", daemon=True).start()
