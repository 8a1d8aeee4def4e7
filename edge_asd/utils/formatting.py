"""Conversion of times, frequency bands and anomaly descriptions to and from text."""

import re
import time
from collections.abc import Iterable, Sequence

from edge_asd.views import NEW_RHYTHM, VIEWS

Span = tuple[float, float]
"""The start and end of a time or frequency interval."""

_SECONDS_PER_UNIT = {"s": 1, "m": 60, "min": 60, "h": 3600, "d": 86_400, "w": 604_800}


def merge_spans(spans: Iterable[Span], max_gap: float = 0) -> list[Span]:
    """Return `spans` sorted, with those that overlap or are at most `max_gap` apart merged."""
    merged: list[Span] = []
    for start, end in sorted(spans):
        if merged and start <= merged[-1][1] + max_gap:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def replace_unprintable(text: str) -> str:
    """Replace control characters, such as terminal escapes, and undecodable bytes with "?"."""
    if text.isprintable():
        return text
    return "".join(character if character.isprintable() else "?" for character in text)


def format_clock(offset_s: float) -> str:
    """Format an offset in a recording, such as 1:05 or 2:00:30."""
    minutes, seconds = divmod(round(offset_s), 60)
    return f"{minutes // 60}:{minutes % 60:02}:{seconds:02}" if minutes >= 60 else f"{minutes}:{seconds:02}"


def format_band(low_hz: float, high_hz: float) -> str:
    if high_hz < 1000:
        return f"{low_hz:.0f}-{high_hz:.0f} Hz"
    return f"{low_hz / 1000:.1f}-{high_hz / 1000:.1f} kHz"


def describe_change(view: str | None, bands_hz: Sequence[Span], resembles: str | None = None) -> str:
    """Describe the cause of a high score, such as "a new tone at 2.4-3.6 kHz, like worn bearing"."""
    text = VIEWS.get(view or "", "the sound changed")
    if bands_hz and view == NEW_RHYTHM:
        rates = " and ".join(f"{low_hz:.0f}-{high_hz:.0f}" for low_hz, high_hz in merge_spans(bands_hz))
        text += f", {rates} times a second"
    elif bands_hz:
        text += " at " + ", ".join(format_band(*band_hz) for band_hz in merge_spans(bands_hz))
    return f"{text}, like {resembles}" if resembles else text


def format_timestamp(unix_time: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M UTC", time.gmtime(unix_time))


def format_duration(duration_s: float) -> str:
    """Format a duration in the largest unit of which it contains at least two."""
    for unit, unit_s in (("days", 86_400), ("h", 3600), ("min", 60)):
        if duration_s >= 2 * unit_s:
            return f"{round(duration_s / unit_s, 1):g} {unit}"
    return f"{duration_s:.0f} s"


def parse_duration(text: str) -> float:
    """Return the seconds in a duration such as "45s" or "1.5 h", or raise ValueError.

    The unit is required, because `shelve 30` could mean seconds, minutes or hours.
    """
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([a-z]+)", text.strip().lower())
    if not match or match[2] not in _SECONDS_PER_UNIT:
        raise ValueError(f"{text!r} is not a number with a unit, such as 45s, 30m, 8h or 2d")
    return float(match[1]) * _SECONDS_PER_UNIT[match[2]]
