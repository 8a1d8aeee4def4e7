"""The metrics of an evaluation: DCASE's official score, and detection at low false-positive rates."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean, harmonic_mean
from typing import Any

import numpy as np

from edge_asd.evaluation.clips import SectionResult
from edge_asd.evaluation.metrics import (
    ScoreHistogram,
    compute_auc,
    compute_confidence_intervals,
    compute_pauc,
)
from edge_asd.evaluation.naming import Clip
from edge_asd.utils.parallel import parallel_map


@dataclass(frozen=True)
class Metric:
    title: str
    compute: Callable[[ScoreHistogram], np.ndarray]
    min_normal_count: int = 1
    """With n normal clips, a false-positive rate below 1 / n is indistinguishable from 0."""


METRICS = {
    "auc": Metric("AUC", lambda histogram: histogram.compute_pauroc(1)),
    "pauc": Metric("pAUC", lambda histogram: histogram.compute_pauc(0.1), 10),
    "aupr": Metric("AUPR", ScoreHistogram.compute_aupr),
    "pauroc": Metric("pAUROC", lambda histogram: histogram.compute_pauroc(0.01), 100),
    "tpr_at_1pct_fpr": Metric("TPR at 1 % FPR", lambda histogram: histogram.compute_tpr(0.01), 100),
    "tpr_at_0.1pct_fpr": Metric("TPR at 0.1 % FPR", lambda histogram: histogram.compute_tpr(0.001), 1000),
}


@dataclass(frozen=True)
class Estimate:
    """A metric's value in [0, 1], and its 95 % confidence interval."""

    value: float
    low: float
    high: float

    def __str__(self) -> str:
        return f"{100 * self.value:.1f} ({100 * self.low:.0f}-{100 * self.high:.0f})"


@dataclass(frozen=True)
class SummaryRow:
    """The labelled clips of one section, or of all. An estimate is None if there are too few normal clips."""

    machine: str | None
    section: str | None
    normal: list[float]
    anomalous: list[float]
    estimates: dict[str, Estimate | None]
    official: dict[str, float]

    @property
    def name(self) -> str:
        return f"{self.machine} {self.section}" if self.machine else "all clips pooled"

    def to_json(self) -> dict[str, Any]:
        return {
            "machine": self.machine,
            "section": self.section,
            "normal_clips": len(self.normal),
            "anomalous_clips": len(self.anomalous),
            "false_alarms": sum(score >= 1 for score in self.normal),
            "caught": sum(score >= 1 for score in self.anomalous),
            **{key: estimate and vars(estimate) for key, estimate in self.estimates.items()},
            "official": self.official,
        }


@dataclass(frozen=True)
class Summary:
    sections: list[SummaryRow]
    pooled: SummaryRow | None
    official_score: float | None
    official_rule: str | None
    notes: list[str]

    @property
    def rows(self) -> list[SummaryRow]:
        return [*self.sections, self.pooled] if self.pooled else self.sections

    def format_table(self) -> list[list[str]]:
        """Return the header and the rows, in percent, without the metrics that no row has."""
        domain_keys = sorted({key for row in self.rows for key in row.official} - METRICS.keys())
        metric_keys = [key for key in METRICS if any(row.estimates[key] for row in self.rows)]
        table = [["Section", "Normal", "Anomalous", *map(_get_title, [*domain_keys, *metric_keys])]]
        for row in self.rows:
            official = (
                f"{100 * row.official[key]:.1f}" if key in row.official else "-" for key in domain_keys
            )
            estimates = (str(row.estimates[key] or "too few") for key in metric_keys)
            table.append([row.name, str(len(row.normal)), str(len(row.anomalous)), *official, *estimates])
        return table

    def to_json(self) -> dict[str, Any]:
        sections = [row.to_json() for row in self.sections]
        return vars(self) | {"sections": sections, "pooled": self.pooled and self.pooled.to_json()}


def summarize_results(results: Sequence[SectionResult]) -> Summary:
    """Compute the metrics of the sections that have both normal and anomalous labelled clips."""
    labelled = [result for result in results if all(_split_by_label(result.scores.items()))]
    if not labelled:
        return Summary([], None, None, None, ["No metrics: they need clips named normal and anomaly."])
    groups: list[Sequence[SectionResult]] = [[result] for result in labelled]
    rows = list(parallel_map(_compute_row, [labelled, *groups] if len(labelled) > 1 else groups))
    pooled = rows.pop(0) if len(labelled) > 1 else None
    official_terms = [value for row in rows for value in row.official.values()]
    if all(result.section.name.startswith("id_") for result in labelled):
        score, rule = fmean(official_terms), "arithmetic mean of AUC and pAUC, as in DCASE 2020"
    else:
        titles = map(_get_title, sorted({key for row in rows for key in row.official}))
        score, rule = float(harmonic_mean(official_terms)), f"harmonic mean of {', '.join(titles)}"
    notes = [
        f"Too few normal clips for {metric.title}: it needs {metric.min_normal_count}, and "
        + (
            f"there are {len(rows[0].normal)}."
            if len(rows) == 1
            else f"{missing_count} of {len(rows)} sections have fewer."
        )
        for key, metric in METRICS.items()
        if (missing_count := sum(row.estimates[key] is None for row in rows))
    ]
    clip_count = sum(len(clips) for result in results for clips in result.section.tests.values())
    if excluded_count := clip_count - sum(len(row.normal) + len(row.anomalous) for row in rows):
        notes.append(
            f"The metrics exclude {excluded_count} of {clip_count} test clips: "
            "unscored, or without labels to compare."
        )
    return Summary(rows, pooled, score, rule, notes)


def _get_title(key: str) -> str:
    """Return the title for a key of METRICS, or for a per-domain key such as auc_source."""
    metric_key, _, domain = key.partition("_")
    return METRICS[key].title if key in METRICS else f"{METRICS[metric_key].title} {domain}"


def _split_by_label(scores: Iterable[tuple[Clip, float]]) -> tuple[list[float], list[float]]:
    """Return the scores of the normal clips and those of the anomalous clips."""
    pairs = list(scores)
    return (
        [score for clip, score in pairs if clip.label == "normal"],
        [score for clip, score in pairs if clip.label == "anomaly"],
    )


def _compute_row(results: Sequence[SectionResult]) -> SummaryRow:
    normal, anomalous = _split_by_label(pair for result in results for pair in result.scores.items())
    histogram = ScoreHistogram.from_scores(normal, anomalous)
    supported = {
        key: metric.compute for key, metric in METRICS.items() if len(normal) >= metric.min_normal_count
    }
    estimates: dict[str, Estimate | None] = dict.fromkeys(METRICS)
    intervals = compute_confidence_intervals(histogram, list(supported.values()))
    for key, interval in zip(supported, intervals, strict=True):
        estimates[key] = Estimate(float(supported[key](histogram)), *interval)
    if len(results) > 1:
        return SummaryRow(None, None, normal, anomalous, estimates, {})
    section, official_terms = results[0].section, _compute_official_terms(results[0])
    return SummaryRow(section.machine, section.name, normal, anomalous, estimates, official_terms)


def _compute_official_terms(result: SectionResult) -> dict[str, float]:
    """Return the values that a section contributes to the official score, by the rule of its year."""
    scores, tests, terms = result.scores, result.section.tests, {}
    if any(name.endswith(("source_test", "target_test")) for name in tests):  # 2021: each domain separately.
        for test_name, clips in tests.items():
            normal, anomalous = _split_by_label((clip, scores[clip]) for clip in clips if clip in scores)
            if normal and anomalous:
                domain = test_name.split("_")[-2]
                terms[f"auc_{domain}"] = compute_auc(normal, anomalous)
                terms[f"pauc_{domain}"] = compute_pauc(normal, anomalous)
        if terms:
            return terms
    normal, anomalous = _split_by_label(scores.items())
    for domain in ("source", "target"):  # From 2022: one domain's normal clips against all anomalies.
        if domain_normal := _split_by_label(pair for pair in scores.items() if pair[0].domain == domain)[0]:
            terms[f"auc_{domain}"] = compute_auc(domain_normal, anomalous)
    return (terms or {"auc": compute_auc(normal, anomalous)}) | {"pauc": compute_pauc(normal, anomalous)}
