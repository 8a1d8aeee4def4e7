"""Self-diagnostics of the monitor, in the status classes of NAMUR NE 107."""

from collections.abc import Iterable
from typing import NamedTuple

from edge_asd.messages import Status

_STATUSES_BY_SEVERITY: tuple[Status, ...] = (
    "failure",
    "function_check",
    "out_of_specification",
    "maintenance_required",
    "ok",
)


class Diagnostic(NamedTuple):
    status: Status
    reason: str
    """Contains no varying numbers, because every change of this text is published and logged."""


def merge_diagnostics(diagnostics: Iterable[Diagnostic]) -> Diagnostic:
    """Return the most severe status, with all reasons in order of severity."""
    ranked = sorted(diagnostics, key=lambda diagnostic: _STATUSES_BY_SEVERITY.index(diagnostic.status))
    return Diagnostic(ranked[0].status, "; ".join(diagnostic.reason for diagnostic in ranked))
