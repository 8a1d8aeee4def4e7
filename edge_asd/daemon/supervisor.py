"""The interface to the service manager: receives signals, and sends systemd notifications."""

import os
import queue
import signal
import socket
import time
from contextlib import suppress

WATCHDOG_INTERVAL_S = 0.5


class Supervisor:
    """Installs handlers for SIGINT, SIGTERM and SIGHUP for the lifetime of the process."""

    def __init__(self) -> None:
        self.stop_requested = self.reload_requested = False
        self._wakeups: queue.SimpleQueue[None] = queue.SimpleQueue()  # Reentrant, so safe in a handler.
        self._last_watchdog_s = 0.0
        # Removed from the environment, so that no child process sends notifications.
        self._notify_address = os.environ.pop("NOTIFY_SOCKET", "")
        for signal_number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
            signal.signal(signal_number, self._handle_signal)

    def wake_loop(self) -> None:
        if self._wakeups.empty():
            self._wakeups.put(None)

    def wait_for_wakeup(self, timeout_s: float) -> None:
        """Block until a signal arrives, `wake_loop` is called, or `timeout_s` has elapsed."""
        with suppress(queue.Empty):
            self._wakeups.get(timeout=timeout_s)

    def notify_systemd(self, message: str) -> None:
        if address := self._notify_address:
            address = "\0" + address[1:] if address.startswith("@") else address
            with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as notify_socket, suppress(OSError):
                notify_socket.sendto(message.encode(), socket.MSG_DONTWAIT, address)

    def ping_watchdog(self, status: str) -> None:
        """Call this only from the scoring loop, whose progress the watchdog verifies."""
        if time.monotonic() - self._last_watchdog_s > WATCHDOG_INTERVAL_S:
            self._last_watchdog_s = time.monotonic()
            self.notify_systemd(f"WATCHDOG=1\nSTATUS={status}")

    def _handle_signal(self, signal_number: int, _frame: object) -> None:
        if signal_number == signal.SIGHUP:
            self.reload_requested = True
        else:
            self.stop_requested = True
        self.wake_loop()
