"""The report of `edge-asd evaluate`."""

from collections.abc import Sequence
from pathlib import Path

from edge_asd.evaluation.clips import SectionResult
from edge_asd.evaluation.summary import Summary, SummaryRow
from edge_asd.models.base import Model
from edge_asd.utils.parallel import parallel_map
from edge_asd_calibration.report import charts
from edge_asd_calibration.report.page import write_page


def write_evaluation_report(
    path: Path, dataset_root: Path, model: Model, results: Sequence[SectionResult], summary: Summary
) -> None:
    rows = [summary.pooled, *summary.sections] if summary.pooled else summary.sections
    labeled_sections = {(row.machine, row.section) for row in rows}
    unlabeled_sections = [
        (result.section, sorted(result.scores.items(), key=lambda pair: -pair[1]))
        for result in results
        if result.scores and (result.section.machine, result.section.name) not in labeled_sections
    ]
    write_page(
        path,
        "evaluation.html",
        root=dataset_root,
        model=model.manifest.name,
        summary=summary,
        curves=list(zip(rows, parallel_map(_plot_curves, rows), strict=True)),
        unlabeled_sections=unlabeled_sections,
        errors=[error for result in results for error in result.errors],
    )


def _plot_curves(row: SummaryRow) -> list[str]:
    plot_functions = (charts.plot_roc, charts.plot_precision_recall, charts.plot_distribution)
    return [plot(row.normal, row.anomalous) for plot in plot_functions]
