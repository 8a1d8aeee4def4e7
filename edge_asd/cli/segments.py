"""Formats a calibration's segments, outliers and excluded spans, with the commands that change them."""

import re
from collections.abc import Iterator, Sequence
from typing import Any

import click

from edge_asd.banks.results import AudioSpan, Outlier, Segment
from edge_asd.utils.formatting import format_clock, format_duration

_CLOCK_PATTERN = re.compile(r"(?:(\d{1,5}):(?=\d\d:))?(\d{1,6}):([0-5]\d)", re.ASCII)


class ClockTime(click.ParamType):
    """An offset in a recording, as `format_clock` writes it."""

    name = "time"

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> int:
        if not (match := _CLOCK_PATTERN.fullmatch(value.strip())):
            self.fail(f"found {value!r}, expected MIN:SEC or H:MIN:SEC, such as 7:30", param, ctx)
        hours, minutes, seconds = map(int, match.groups("0"))
        return 3600 * hours + 60 * minutes + seconds


def describe_spans(
    segments: Sequence[Segment],
    outliers: Sequence[Outlier],
    excluded: Sequence[AudioSpan],
    machine_id: str,
    max_count: int | None = None,
) -> Iterator[str]:
    """Yield lines. max_count: the limit for each list."""
    groups: list[tuple[str, str, Sequence[Sequence[AudioSpan]]]] = [
        (
            "The audio changes between these segments, and all of them count as normal. "
            "Exclude any in which the machine was not healthy:",
            "exclude",
            [segment.spans for segment in segments],
        ),
        (
            "These brief intervals are outliers, and are excluded. Include any that is normal:",
            "include",
            [[outlier] for outlier in outliers if outlier.excluded],
        ),
        (
            "These recordings are outliers, but count as normal. Exclude any that is not:",
            "exclude",
            [[outlier] for outlier in outliers if not outlier.excluded],
        ),
        ("These intervals are excluded:", "include", [[span] for span in excluded]),
    ]
    for heading, command, items in groups:
        if items:
            yield heading
        for spans in items[:max_count]:
            first, last = spans[0], spans[-1]
            start, end = format_clock(first.start_s), format_clock(last.end_s)
            start_source, option = (
                (f" of {first.source}", f" --through {last.reference}") if len(spans) > 1 else ("", "")
            )
            duration = format_duration(sum(span.end_s - span.start_s for span in spans))
            yield f"  {start}{start_source} to {end} of {last.source} ({duration})"
            arguments = f"{first.reference} {start} {end}{option} --machine {machine_id}"
            yield f"    edge-asd bank {command} {arguments}"
        if max_count and len(items) > max_count:
            yield f"  and {len(items) - max_count} more, which `edge-asd bank segments` lists"
