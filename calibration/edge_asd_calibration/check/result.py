"""The result of one check."""

from dataclasses import dataclass
from typing import Literal

Outcome = Literal["ok", "warning", "failed"]


@dataclass(frozen=True)
class CheckResult:
    """The outcome "failed" prevents monitoring, and "warning" needs a technician's assessment."""

    subject: str
    outcome: Outcome
    message: str
    remedy: str | None = None

    def to_json(self) -> dict[str, str | None]:
        """Return the documented fields of `check --json`."""
        return {"subject": self.subject, "outcome": self.outcome, "what": self.message, "remedy": self.remedy}
