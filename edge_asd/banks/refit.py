"""Fits a bank to a version's recordings, and checks the effect of a change on the known faults."""

import logging
import shlex
import sys
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from edge_asd.banks.results import ScoreSummary
from edge_asd.detector import Detector, WindowScore
from edge_asd.errors import EdgeAsdError
from edge_asd.models.base import Model
from edge_asd.scoring.bank import Bank
from edge_asd.scoring.fitting.bank import fit_bank, fit_known_faults
from edge_asd.scoring.stop_detection import WindowSpectrumStream
from edge_asd.store.banks import BankStore, CorruptDataError
from edge_asd.store.reference_audio import build_references, read_excerpt
from edge_asd.store.versions import Recording, Recordings, filter_by_kind

log = logging.getLogger(__name__)

StepCallback = Callable[[float], None]
"""Receives the seconds of audio that were processed since the previous call."""

# Long recordings are scored by excerpts, which bounds the time that validation takes.
_MAX_EXCERPTS = 12
_EXCERPT_S = 30
# More windows than a single transient overlaps.
_MIN_SUSTAINED_WINDOWS = 15


class NotCalibratedError(EdgeAsdError):
    """The machine's bank has no normal audio."""

    @classmethod
    def for_machine(cls, machine_id: str) -> "NotCalibratedError":
        return cls(f"{machine_id} is not calibrated", "Run `edge-asd calibrate normal` first.")


@dataclass(frozen=True)
class RefitJob:
    store: BankStore
    old_recordings: Recordings
    new_recordings: Recordings
    false_alarms_per_week: float
    validate: bool = False
    """Score the added audio, and reject a change that masks a known fault. False for an undo or a restore."""


@dataclass(frozen=True)
class RefitResult:
    bank: Bank
    added_audio_scores: dict[str, ScoreSummary] = field(default_factory=dict)
    """Against the bank "before" and "after" the change. Empty if the audio was not scored."""


def load_current_bank(
    state_dir: Path, machine_id: str, model: Model, on_progress: StepCallback | None = None
) -> Bank:
    """Return the machine's bank for `model`. Writes nothing: without a cached fit, it is fitted in memory."""
    store = BankStore(state_dir, machine_id)
    recordings = store.read_current_version().recordings
    if not filter_by_kind(recordings, "normal"):
        raise NotCalibratedError(
            f"{machine_id} is not calibrated in {state_dir}",
            "Run `edge-asd calibrate normal` first, or pass another --state or --machine.",
        )
    if bank := store.load_fit(recordings, model.fingerprint):
        return bank
    log.warning("Fitting the bank of %s to this model. `edge-asd bank rebuild` saves the result.", machine_id)
    return _fit_recordings(model, store, recordings, on_progress)


def refit_bank(model: Model, job: RefitJob, on_step: StepCallback | None = None) -> RefitResult:
    """Fit `job.new_recordings`. Raise EdgeAsdError if that would mask a known fault. Writes nothing."""
    store, old_recordings, new_recordings = job.store, job.old_recordings, job.new_recordings
    known_faults = tuple(
        fault for fault in filter_by_kind(new_recordings, "fault") if job.validate and fault in old_recordings
    )
    old_bank = store.load_fit(old_recordings, model.fingerprint)
    if not old_bank and known_faults and filter_by_kind(old_recordings, "normal"):
        try:
            old_bank = _fit_recordings(model, store, old_recordings, None)
        except CorruptDataError:  # Recalibration is a remedy for corrupt audio, so it must remain possible.
            old_bank = None
    new_bank = store.load_fit(new_recordings, model.fingerprint)
    if not new_bank and old_bank and _get_baseline(old_recordings) == _get_baseline(new_recordings):
        fault_references = build_references(store, filter_by_kind(new_recordings, "fault", "peer"))
        new_bank = fit_known_faults(model, old_bank, fault_references)
    new_bank = new_bank or _fit_recordings(model, store, new_recordings, on_step)
    if not job.validate:
        return RefitResult(new_bank)
    existing = set(old_recordings)
    added = tuple(
        recording for recording in new_recordings if recording not in existing and recording.kind != "peer"
    )
    # A known fault can occur anywhere in added normal audio, so in that case all of it is scored.
    may_contain_fault = bool(known_faults and filter_by_kind(added, "normal"))
    max_excerpts = sys.maxsize if may_contain_fault else _MAX_EXCERPTS
    summaries = _score_recordings(model, job, added, [old_bank, new_bank], max_excerpts) if old_bank else []
    if old_bank and known_faults:
        detected_names = summaries[0].resembles if summaries and may_contain_fault else ()
        _check_known_faults(model, job, known_faults, old_bank, new_bank, detected_names)
    return RefitResult(new_bank, dict(zip(("before", "after"), summaries, strict=False)))


def select_excerpts(
    recordings: Recordings, excerpt_s: float, max_count: int
) -> list[tuple[Recording, float, float]]:
    """Return (recording, start_s, duration_s) of at most `max_count` evenly spaced excerpts.

    No excerpt contains excluded audio.
    """
    excerpts = [
        (recording, float(start_s), float(min(excerpt_s, high_s - start_s)))
        for recording in recordings
        for low_s, high_s in recording.active_spans
        for start_s in np.arange(low_s, max(low_s + 1e-3, high_s - excerpt_s / 2), excerpt_s)
    ]
    indices = np.linspace(0, len(excerpts) - 1, min(max_count, len(excerpts))).astype(int)
    return [excerpts[index] for index in indices]


def _get_baseline(recordings: Recordings) -> Recordings:
    """Return the recordings that determine everything in a bank except its fault classifiers."""
    return filter_by_kind(recordings, "normal", "noise")


def _fit_recordings(
    model: Model, store: BankStore, recordings: Recordings, on_step: StepCallback | None
) -> Bank:
    ordered_recordings = _get_baseline(recordings) + filter_by_kind(recordings, "fault", "peer")
    return fit_bank(model, build_references(store, ordered_recordings), on_step)


def _check_known_faults(
    model: Model,
    job: RefitJob,
    faults: Recordings,
    old_bank: Bank,
    new_bank: Bank,
    detected_names: Sequence[str],
) -> None:
    """Raise EdgeAsdError if `new_bank` would mask one of `faults`.

    detected_names: the known faults that `old_bank` detects in the audio that is being added as normal.

    A bank is fitted to its examples of a fault, and still flags those when it would miss the next occurrence.
    Their scores are therefore not sufficient: also check `detected_names`, and the banks without faults.
    """
    banks = [old_bank, new_bank, fit_known_faults(model, old_bank, []), fit_known_faults(model, new_bank, [])]
    for fault in faults:
        if not (summaries := _score_recordings(model, job, (fault,), banks)):
            continue
        old_score, new_score, old_baseline_score, new_baseline_score = (
            summary.score for summary in summaries
        )
        if fault.name in detected_names or (
            old_baseline_score >= 1 and new_baseline_score < min(1, old_baseline_score / 4)
        ):
            effect = "the new audio resembles it"
        elif old_score >= 1 > new_score:
            effect = f"its score would fall from {old_score:.1f} to {new_score:.1f}, below the threshold of 1"
        else:
            continue
        if summaries[1].off > 0.5:
            effect = "it would be classified as the stopped machine"
        raise EdgeAsdError(
            f"Refused: this would mask the known {fault.role} ({fault.source}): {effect}. If that is not a "
            f"fault, run `edge-asd bank forget {shlex.quote(fault.label or fault.id)}` first."
        )


def _score_recordings(
    model: Model, job: RefitJob, recordings: Recordings, banks: list[Bank], max_excerpts: int = _MAX_EXCERPTS
) -> list[ScoreSummary]:
    """Return one summary per bank, or an empty list if `recordings` contain no complete window."""
    excerpt_s = max(_EXCERPT_S, model.window_s)
    windows_by_bank: list[list[WindowScore]] = [[] for _ in banks]
    for recording, start_s, duration_s in select_excerpts(recordings, excerpt_s, max_excerpts):
        audio = read_excerpt(job.store, recording.id, start_s, duration_s)
        if audio is None or len(audio) < model.manifest.window_samples:
            continue
        audio *= recording.scale
        detectors = [Detector(model, bank, recording.channels, job.false_alarms_per_week) for bank in banks]
        # Inference dominates the cost, so the banks share the features.
        features_by_channel_count = {
            channel_count: model.extract_features(audio[:, :channel_count])
            for channel_count in {detector.channels for detector in detectors}
        }
        for windows, detector in zip(windows_by_bank, detectors, strict=True):
            features, stopped = features_by_channel_count[detector.channels], None
            if stop_detector := detector.bank.stop_detector:
                spectra = WindowSpectrumStream(model.window_s).push_block(audio, features.start_s)
                stopped = stop_detector.detect_stops(spectra).tolist()
            windows += detector.score_features(features, stopped)
    return [_summarize_scores(windows) for windows in windows_by_bank if windows]


def _summarize_scores(windows: list[WindowScore]) -> ScoreSummary:
    stopped = np.array([window.off for window in windows], bool)
    scores = np.where(stopped, 0, [window.score for window in windows])
    fault_counts = Counter(window.resembles for window in windows if window.resembles and window.score >= 1)
    min_count = min(_MIN_SUSTAINED_WINDOWS, len(windows) / 2)
    return ScoreSummary(
        score=float(np.median(scores)),
        over=float(np.mean(scores >= 1)),
        off=float(stopped.mean()),
        resembles=tuple(name for name, count in fault_counts.items() if count >= min_count),
    )
