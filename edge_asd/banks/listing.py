"""Describes a bank's stored versions. Imports no numeric library."""

from typing import Any

from edge_asd.messages import format_utc
from edge_asd.store.versions import Version, sum_duration_s


def serialize_versions(versions: list[Version]) -> dict[str, Any]:
    current_recordings = versions[-1].recordings if versions else ()
    return {
        "versions": [
            {
                "version": version.number,
                "time": format_utc(version.time),
                "change": version.change,
                "normal_s": sum_duration_s(version.recordings, "normal"),
                "noise_s": sum_duration_s(version.recordings, "noise"),
                "faults": list_fault_names(version),
            }
            for version in versions
        ],
        "recordings": [{"id": recording.id, **recording.model_dump()} for recording in current_recordings],
    }


def list_fault_names(version: Version) -> list[str]:
    return sorted({recording.name for recording in version.recordings if recording.kind == "fault"})


def list_changed_marks(current: Version, target: Version) -> set[str]:
    """Return the events whose marks differ between two versions, or none if other recordings differ too."""
    event_ids = {recording.event or "" for recording in set(current.recordings) ^ set(target.recordings)}
    return set() if "" in event_ids else event_ids
