"""The rows of the condition tables. A row's time is the start of its interval."""

from typing import Any, NamedTuple

from edge_asd.messages import BAND_FIELDS, CONDITION_INTERVAL_S, Condition

CONDITION_RESOLUTIONS_S = (CONDITION_INTERVAL_S, 600)
INDICATOR_FIELDS = ("level_dbfs", "level_db", *BAND_FIELDS.values(), "crest_factor", "kurtosis")
VALUE_FIELDS = ("measured_s", "run_hours", "starts", *INDICATOR_FIELDS)

ADD_CONDITION_SQL = f"INSERT INTO conditions_{CONDITION_INTERVAL_S} VALUES (?, ?{', ?' * len(VALUE_FIELDS)})"
# The columns after `time`, for a group of rows. SQLite divides by zero to NULL.
CONDITION_AGGREGATES_SQL = ", ".join(
    [
        "sum(measured_s), max(run_hours), max(starts)",
        *(f"round(sum({name} * measured_s) / sum(measured_s), 2)" for name in INDICATOR_FIELDS),
    ]
)


class ConditionPoint(NamedTuple):
    """The fields of `Condition` from `time` to `time + span_s`: mean indicators, and the final counters."""

    time: float
    span_s: int
    values: dict[str, Any]

    @staticmethod
    def from_row(row: tuple[Any, ...]) -> "ConditionPoint":
        return ConditionPoint(row[0], row[1], dict(zip(VALUE_FIELDS, row[2:], strict=True)))


def build_condition_row(condition: Condition) -> tuple[Any, ...]:
    values = (getattr(condition, name) for name in VALUE_FIELDS)
    return condition.machine, round(condition.time) - CONDITION_INTERVAL_S, *values
