"""Formats measured changes and events as text for a work order. Imports no numeric library."""

from collections.abc import Sequence

from edge_asd.messages import Event, Finding
from edge_asd.utils.formatting import describe_change

UNEXPECTED_STOP = "silent while the PLC reports running"
CLIPPING = "the close microphone clips: a much louder machine, or a sensor fault"


def _format_band(low_hz: float, high_hz: float) -> str:
    low_hz, high_hz = (float(f"{edge_hz:.2g}") for edge_hz in (low_hz, high_hz))
    if high_hz <= 1000:
        return f"{low_hz:g}-{high_hz:g} Hz"
    return (
        f"{low_hz:g} Hz-{high_hz / 1000:g} kHz"
        if low_hz < 1000
        else f"{low_hz / 1000:g}-{high_hz / 1000:g} kHz"
    )


def _format_db(change_db: float) -> str:
    return f"{round(change_db):+d} dB" if abs(change_db) > 0.5 else "unchanged"


def format_finding(finding: Finding) -> str:
    """Return text such as "impacts at 87 Hz, new, in 2-4 kHz (+9 dB)"."""
    band, size, frequency_hz = (
        _format_band(*finding.band_hz),
        _format_db(finding.change_db),
        finding.frequency_hz,
    )
    frequency = (
        "" if frequency_hz is None else f" at {round(frequency_hz, 1 if frequency_hz < 50 else 0):g} Hz"
    )
    if finding.kind == "pitch":
        return f"tones {finding.direction} {abs(finding.change_percent or 0):g} % in frequency"
    if finding.kind == "noise":
        return f"noise {finding.direction} in {band} ({size})"
    if finding.kind == "tone":
        return f"tone{frequency}, {finding.direction} ({size})"
    if finding.kind == "transients":
        name = f"impacts{frequency}" if frequency else "isolated impacts"
        return f"{name}, {finding.direction}, in {band} (peak {size})"
    size = "" if abs(finding.change_db) <= 0.5 else f" ({size})"
    return f"{finding.kind}{frequency}, {finding.direction}, in {band}{size}"


def format_description(findings: Sequence[Finding], level_change_db: float | None, default: str) -> str:
    """default: what the detector attributes the score to, which stands in if there are no `findings`."""
    level = [] if level_change_db is None else [f"level {_format_db(level_change_db)}"]
    texts = [
        format_finding(finding) + ", also at the far microphone" * finding.ambient for finding in findings
    ]
    return "; ".join([*(texts or [default]), *level])


def describe_event(event: Event) -> str:
    """Return the text for any event, including one that an earlier release stored without a description."""
    if event.test:
        return ""
    if event.cause == "stopped":
        return UNEXPECTED_STOP
    text = event.description or (
        CLIPPING if event.pattern == "clipping" else describe_change(event.view, event.bands_hz)
    )
    text = f"recurring: {text}" if event.pattern == "recurring" else text
    return f"{text}; like {event.resembles}" if event.resembles else text
