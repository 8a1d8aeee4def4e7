"""Logs one line per state change, rate-limited and formatted for journald."""

import logging
import os
import sys
import time
from collections import Counter

from edge_asd.messages import Change, Event, Health
from edge_asd.monitor.descriptions import describe_event

log = logging.getLogger(__name__)

RATE_LIMIT_LINES, RATE_LIMIT_PERIOD_S = 20, 600
_SYSLOG_PRIORITIES = {logging.CRITICAL: 2, logging.ERROR: 3, logging.WARNING: 4}
_SYSLOG_INFO = 6


def log_change(change: Change) -> None:
    if isinstance(change, Health):
        level = logging.INFO if change.status in ("ok", "function_check") else logging.WARNING
        state = "" if change.state == "unknown" else f", machine {change.state}"
        log.log(level, "%s: health %s%s: %s", change.machine, change.status, state, change.reason)
    elif isinstance(change, Event):
        level = logging.WARNING if change.change in ("started", "escalated") else logging.INFO
        kind = "test " * change.test + "shadow " * change.shadow + change.level
        peak = "" if change.peak_score is None else f", peak score {change.peak_score:.2f}"
        text = (
            describe_event(change) if change.change in ("started", "escalated", "updated", "cleared") else ""
        )
        details = f"(event {change.id}{peak}){text and ': '}{text}"
        log.log(level, "%s: %s %s %s", change.machine, kind, change.change, details)


class RateLimitFilter(logging.Filter):
    """Passes RATE_LIMIT_LINES records per call site and subject in every RATE_LIMIT_PERIOD_S.

    The subject is the leading "%s: " argument, so a flapping card does not suppress other machines' lines.
    """

    def __init__(self) -> None:
        super().__init__()
        self._counts: Counter[tuple[str, int, str]] = Counter()
        self._period_start_s = time.monotonic()

    def filter(self, record: logging.LogRecord) -> bool:
        if time.monotonic() - self._period_start_s > RATE_LIMIT_PERIOD_S:
            self._counts, self._period_start_s = Counter(), time.monotonic()
        subject = (
            str(record.args[0])
            if str(record.msg).startswith("%s: ") and isinstance(record.args, tuple)
            else ""
        )
        key = record.pathname, record.lineno, subject
        self._counts[key] += 1
        if self._counts[key] == RATE_LIMIT_LINES:
            record.msg = f"{record.msg} (similar lines are suppressed for up to {RATE_LIMIT_PERIOD_S} s)"
        return self._counts[key] <= RATE_LIMIT_LINES


class _JournaldFormatter(logging.Formatter):
    """journald adds the timestamp, and parses the priority from the prefix of each line."""

    def format(self, record: logging.LogRecord) -> str:
        priority = _SYSLOG_PRIORITIES.get(record.levelno, _SYSLOG_INFO)
        return "\n".join(f"<{priority}>{line}" for line in super().format(record).splitlines())


def configure_logging(rate_limited: bool) -> None:
    handler = logging.StreamHandler()
    stderr_stat = os.fstat(sys.stderr.fileno())
    if os.environ.get("JOURNAL_STREAM") == f"{stderr_stat.st_dev}:{stderr_stat.st_ino}":
        handler.setFormatter(_JournaldFormatter())
    else:
        handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%Y-%m-%d %H:%M:%S"))
    if rate_limited:
        handler.addFilter(RateLimitFilter())
    logging.basicConfig(level=logging.INFO, handlers=[handler])
