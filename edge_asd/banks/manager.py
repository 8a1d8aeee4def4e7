"""Creates one machine's bank versions. A version is fitted, validated, stored and activated atomically."""

import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from edge_asd.banks.context import CommandContext, EventMark
from edge_asd.banks.ingest import NOISE_REFERENCE_REMEDY
from edge_asd.banks.refit import RefitJob, RefitResult
from edge_asd.banks.results import (
    MAX_NOVEL_FRACTION,
    MIN_COVERED_S,
    BankResult,
    CalibrationSummary,
    read_spans,
)
from edge_asd.config.schema import MachineConfig
from edge_asd.errors import EdgeAsdError
from edge_asd.scoring.bank import Bank
from edge_asd.store.banks import BankStore
from edge_asd.store.history import History
from edge_asd.store.reference_audio import RecordingStager
from edge_asd.store.versions import MAX_RECORDINGS, Recordings, filter_by_kind, sum_duration_s
from edge_asd.utils.progress import ProgressCallback

log = logging.getLogger(__name__)

# Learning the stopped machine as normal would defeat the detection of both a stop and a seizure.
_MAX_STOPPED_FRACTION = 0.1


class BankManager:
    """Callers hold `lock_bank()` from reading the current version until `create_version` returns."""

    def __init__(self, context: CommandContext, machine: MachineConfig) -> None:
        self.context, self.machine = context, machine
        self.store = BankStore(context.config.state_dir, machine.id)
        self._max_audio_bytes = context.config.storage.reference_max_mb * 1e6
        self._lock = threading.RLock()

    def create_stager(self, retained_recordings: Recordings) -> RecordingStager:
        """Return a stager whose quota is what `retained_recordings` leave of storage.reference_max_mb."""
        used_bytes = self.store.get_audio_size_bytes(retained_recordings)
        return RecordingStager(self.store, self._max_audio_bytes - used_bytes)

    @contextmanager
    def lock_bank(self) -> Iterator[None]:
        """Exclude other changes to this bank, and prune the store on exit."""
        with self._lock:
            self.context.check_writable()
            try:
                yield
            finally:
                # Prune after a rejected change too: its audio is already in the store.
                with suppress(EdgeAsdError, OSError):
                    self.context.check_writable()
                    self.store.prune_versions(self._max_audio_bytes)

    def create_version(
        self,
        old_recordings: Recordings,
        new_recordings: Recordings,
        description: str,
        undo_to: int | None,
        on_progress: ProgressCallback,
        validate: bool = False,
        operator_note: str | None = None,
        keep_marks: bool = False,
    ) -> BankResult:
        """Make `new_recordings` the current version, and update the marks of the affected events.

        validate: see RefitJob.
        operator_note: stored with the events whose marks change.
        keep_marks: do not remove the mark of an event whose audio is removed.
        """
        machine_id = self.machine.id
        if len(new_recordings) > MAX_RECORDINGS:
            raise EdgeAsdError(
                f"The bank would have {len(new_recordings)} recordings, expected at most {MAX_RECORDINGS}. "
                "Concatenate the short ones."
            )
        refit = self._run_refit(old_recordings, new_recordings, on_progress, validate)
        added_recordings = tuple(set(new_recordings) - set(old_recordings))
        scores_before = refit.added_audio_scores.get("before") if refit else None
        if (
            scores_before
            and scores_before.off > _MAX_STOPPED_FRACTION
            and filter_by_kind(added_recordings, "normal")
            and filter_by_kind(new_recordings, "noise")
        ):
            raise EdgeAsdError(
                f"Refused: {scores_before.off:.0%} of this audio matches the stopped machine, expected at "
                f"most {_MAX_STOPPED_FRACTION:.0%}. Record while it runs. {NOISE_REFERENCE_REMEDY}"
            )
        on_progress("Saving", 0, 0, "")  # The last point at which the client can cancel.
        self.context.check_writable()
        if refit:
            self.store.save_fit(new_recordings, refit.bank)
        version = self.store.add_version(new_recordings, description, undo_to)
        self.context.activate_bank(machine_id, refit.bank if refit else None, version.number)
        log.info("%s: bank version %d: %s", machine_id, version.number, description)
        # Only a change of nothing but marks retracts one. A recalibration leaves the history as it is.
        changed_recordings = set(old_recordings) ^ set(new_recordings)
        retracts_marks = not keep_marks and all(recording.event for recording in changed_recordings)
        old_marks, new_marks = _get_event_marks(old_recordings), _get_event_marks(new_recordings)
        for event_id in old_marks.keys() | new_marks.keys():
            if (mark := new_marks.get(event_id)) != old_marks.get(event_id) and (mark or retracts_marks):
                self.store_mark(event_id, mark, operator_note)
        return BankResult(
            machine=machine_id,
            version=version.number,
            reason=f"{machine_id}: {description} (bank version {version.number})",
            calibration=self._summarize_calibration(refit.bank, new_recordings) if refit else None,
            new_sound=refit.added_audio_scores if refit else {},
        )

    def store_mark(self, event_id: str, mark: EventMark | None, note: str | None) -> None:
        """Write `mark` and `note` to the history, unless it has them already."""
        with suppress(EdgeAsdError):  # The event has expired, or is from another installation.
            event = History(self.context.config.state_dir).get_event(event_id)
            # The daemon writes the history with a delay, so a stored None does not prove that no mark is set.
            if not (mark and event and event.mark == mark and note in (None, event.note)):
                self.context.mark_event(self.machine.id, event_id, mark, note)

    def load_bank(self) -> bool:
        """Activate the current version. Return False if it has no cached fit and needs `rebuild_bank`."""
        with self._lock:
            version = self.store.read_current_version()
            bank = self.store.load_fit(version.recordings, self.context.model.fingerprint)
            if not bank and filter_by_kind(version.recordings, "normal"):
                return False
            self.context.activate_bank(self.machine.id, bank, version.number)
            return True

    def rebuild_bank(self, on_progress: ProgressCallback, ignore_save_error: bool = False) -> BankResult:
        """Fit the current version to the loaded model and activate it, without creating a version."""
        machine_id = self.machine.id
        with self.lock_bank():
            version = self.store.read_current_version()
            refit = self._run_refit((), version.recordings, on_progress, validate=False)
            self.context.check_writable()
            self.context.activate_bank(machine_id, refit.bank if refit else None, version.number)
            try:
                if refit:
                    self.store.save_fit(version.recordings, refit.bank)
            except OSError as error:
                if not ignore_save_error:
                    raise
                # A full disk must not leave the machine unmonitored.
                log.warning("%s: the rebuilt bank is active, but cannot be saved: %s", machine_id, error)
        state = f"bank version {version.number} is fitted to this model" if refit else "not calibrated"
        return BankResult(
            machine=machine_id,
            version=version.number,
            reason=f"{machine_id}: {state}",
            calibration=self._summarize_calibration(refit.bank, version.recordings) if refit else None,
        )

    def _run_refit(
        self,
        old_recordings: Recordings,
        new_recordings: Recordings,
        on_progress: ProgressCallback,
        validate: bool,
    ) -> RefitResult | None:
        """Return None if `new_recordings` has no normal audio."""
        if not filter_by_kind(new_recordings, "normal"):
            return None
        total_s = sum_duration_s(new_recordings, "normal") + sum_duration_s(new_recordings, "noise")
        completed_s = 0.0

        def report_step(step_s: float) -> None:
            nonlocal completed_s
            completed_s += step_s
            on_progress("Fitting", min(completed_s, total_s), total_s, "")

        report_step(0)
        false_alarms_per_week = self.machine.alarm.false_alarms_per_week
        job = RefitJob(self.store, old_recordings, new_recordings, false_alarms_per_week, validate)
        return self.context.run_refit(job, report_step)

    def _summarize_calibration(self, bank: Bank, recordings: Recordings) -> CalibrationSummary:
        false_alarms_per_week, summary = self.machine.alarm.false_alarms_per_week, bank.summary
        threshold = bank.compute_threshold(false_alarms_per_week)
        new_share = summary["coverage"][-1][1] if summary["coverage"] else None
        segments, outliers, excluded = read_spans(summary, recordings)
        return CalibrationSummary(
            normal_s=summary["normal_s"],
            noise_s=summary["noise_s"],
            repeated_s=summary["repeated_s"],
            modes=summary["modes"],
            faults=summary["faults"],
            channels=bank.channels,
            recognises_off=bank.stop_detector.is_reliable if bank.stop_detector else None,
            false_alarms_per_week=false_alarms_per_week,
            provisional=bool(threshold.provisional),
            needed_s=threshold.needed_s,
            new_share=new_share,
            outliers=outliers,
            segments=segments,
            excluded=excluded,
            covered=summary["normal_s"] >= MIN_COVERED_S
            and new_share is not None
            and new_share <= MAX_NOVEL_FRACTION,
        )


def _get_event_marks(recordings: Recordings) -> dict[str, EventMark]:
    return {
        recording.event: "normal" if recording.approved else "fault"
        for recording in recordings
        if recording.event
    }
