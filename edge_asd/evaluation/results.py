"""DCASE's result files: a score and a decision for each test clip."""

import csv
from pathlib import Path

from edge_asd.evaluation.clips import SectionResult


def write_results(result: SectionResult, output_directory: Path) -> list[Path]:
    """Write two CSV files for each test set, and return their paths."""
    paths = []
    for test_name, clips in result.section.tests.items():
        scores = sorted(
            (result.section.get_clip_name(clip), result.scores[clip])
            for clip in clips
            if clip in result.scores
        )
        decisions = [(name, int(score >= 1)) for name, score in scores]
        for prefix, rows in (("anomaly_score", scores), ("decision_result", decisions)):
            path = output_directory / f"{prefix}_{result.section.machine}_{test_name}.csv"
            if not rows:
                path.unlink(missing_ok=True)  # A stale file would be mistaken for this run's output.
                continue
            with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as file:
                csv.writer(file, lineterminator="\n").writerows(
                    (_escape_formula(name), value) for name, value in rows
                )
            paths.append(path)
    return paths


def _escape_formula(file_name: str) -> str:
    """Return an equivalent path that a spreadsheet does not interpret as a formula."""
    return f"./{file_name}" if file_name.startswith(("=", "+", "-", "@", "\t", "\r")) else file_name
