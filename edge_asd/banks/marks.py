"""Adds the audio of an event to a bank, when an operator marks it as normal or as a fault."""

import dataclasses
import time
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.audio.files import read, read_blocks
from edge_asd.banks.calibration import add_recordings
from edge_asd.banks.context import CommandContext, EventMark
from edge_asd.banks.ingest import AudioIngestor
from edge_asd.banks.manager import BankManager
from edge_asd.banks.refit import NotCalibratedError, RefitJob
from edge_asd.banks.results import IngestResult
from edge_asd.detector import Detector
from edge_asd.errors import EdgeAsdError, InputError
from edge_asd.messages import Event
from edge_asd.monitor.alarm import ALARM_SCORE
from edge_asd.scoring.bank import Bank
from edge_asd.store.evidence import PART_S, Clip, find_clip, find_parts
from edge_asd.store.history import History
from edge_asd.store.versions import Recording, filter_by_kind, get_channel_count
from edge_asd.utils.formatting import format_duration, merge_spans
from edge_asd.utils.progress import ProgressCallback

_CLIP_WRITE_TIMEOUT_S = 3
_CLIP_POLL_INTERVAL_S = 0.25
_MIN_PEAK_FRACTION = 0.5  # A window that scores less, relative to the peak, contains little of the anomaly.
_QUOTA_FRACTION = 0.95  # The bank's encoder compresses slightly less than the recorder's.


def learn_event(
    manager: BankManager,
    mark: EventMark,
    *,
    event_id: str | None,
    label: str | None,
    operator_note: str | None,
    on_progress: ProgressCallback,
) -> IngestResult:
    """Add an event, by default the latest: all its stored audio as normal, or its clip as a fault."""
    context, machine = manager.context, manager.machine
    current_recordings = manager.store.read_current_version().recordings
    if not filter_by_kind(current_recordings, "normal"):
        raise NotCalibratedError.for_machine(machine.id)
    event = _find_event(History(context.config.state_dir), machine.id, event_id)
    clip, window_s = _wait_for_clip(context, event, on_progress), context.model.window_s

    def is_from_event(recording: Recording) -> bool:
        return recording.event == event.id

    if mark == "normal" and any(map(is_from_event, filter_by_kind(current_recordings, "fault"))):
        raise EdgeAsdError(
            f"Refused: event {event.id} is a known fault, and this would mask it. If it is not a fault, "
            f"undo that mark or run `edge-asd bank forget {event.id}` first."
        )
    retained_recordings = tuple(recording for recording in current_recordings if not is_from_event(recording))
    with manager.create_stager(retained_recordings) as stager:
        ingestor = AudioIngestor(stager, on_progress, window_s, mark, label)
        if mark == "fault":
            audio = _read_fault_audio(manager, event, clip, retained_recordings)
            ingestor.ingest_clip(lambda: [audio], audio.shape[1], f"event {event.id}", event.id)
        else:
            stop_bank = manager.store.load_fit(current_recordings, context.model.fingerprint)
            _ingest_whole_event(context, ingestor, event, clip, stager.quota_bytes, stop_bank)
        min_channel_count = min(get_channel_count(current_recordings), len(machine.channels))
        if any(recording.channels < min_channel_count for recording in ingestor.recordings):
            raise EdgeAsdError(
                f"The clip of event {event.id} has 1 channel, but the bank has 2 (close and far)."
            )
        result = add_recordings(
            manager,
            stager,
            ingestor.recordings,
            is_from_event,
            "learned",
            on_progress,
            notes=ingestor.notes,
            operator_note=operator_note,
        )
    if any(recording.kind == mark for recording in filter(is_from_event, current_recordings)):
        manager.store_mark(event.id, mark, operator_note)  # The mark is unchanged, but the note can be new.
    would_alarm_again = _predict_alarm(manager, event.id) if mark == "normal" else None
    return dataclasses.replace(result, event_id=event.id, would_alarm_again=would_alarm_again)


def _read_fault_audio(
    manager: BankManager, event: Event, clip: Clip, other_recordings: tuple[Recording, ...]
) -> np.ndarray:
    """Return the interval of `clip` in which every window contains the fault.

    other_recordings: the bank's recordings that are not from `event`.
    """
    audio, context = read(clip.path), manager.context
    window_s, alarm = context.model.window_s, manager.machine.alarm
    # The clip was triggered when the event opened or, if that is later, when it escalated.
    opened_s = event.start + alarm.on_delay_s - clip.start
    trigger_s = max(opened_s, clip.duration_s - context.config.storage.evidence_after_s)
    if event.pattern != "recurring":
        # The clip starts with normal audio. The fault is present when the first anomalous window ends.
        onset_s = max(0, min(event.start - clip.start - 1, clip.duration_s - window_s))
        audio, trigger_s = audio[round(onset_s * RATE_HZ) :], trigger_s - onset_s
    # A brief anomaly ends before its clip does, and a recurring one before the trigger.
    detector = Detector(
        context.model, _load_bank(manager, other_recordings), audio.shape[1], alarm.false_alarms_per_week
    )
    if not (windows := detector.push_block(audio)):
        return audio  # The ingestor reports that it is too short.
    # A faint fault raises only the evidence.
    scores = [max(window.score, min(window.evidence, ALARM_SCORE)) for window in windows]
    # An earlier window can contain a start of the machine, which scores higher.
    is_recent = [0 <= trigger_s - window.end_s <= window_s for window in windows]
    first = last = max(range(len(windows)), key=lambda index: (is_recent[index], scores[index]))
    min_score = min(_MIN_PEAK_FRACTION * scores[first], ALARM_SCORE)
    while first > 0 and scores[first - 1] >= min_score:
        first -= 1
    while last + 1 < len(windows) and scores[last + 1] >= min_score:
        last += 1
    end_sample = round(windows[last].end_s * RATE_HZ) if last + 1 < len(windows) else len(audio)
    return audio[round(windows[first].start_s * RATE_HZ) : end_sample]


def _load_bank(manager: BankManager, recordings: tuple[Recording, ...]) -> Bank:
    """Return the cached fit of `recordings`, or fit them without saving the result."""
    if not filter_by_kind(recordings, "normal"):
        raise NotCalibratedError.for_machine(manager.machine.id)
    if bank := manager.store.load_fit(recordings, manager.context.model.fingerprint):
        return bank
    current_recordings = manager.store.read_current_version().recordings
    job = RefitJob(manager.store, current_recordings, recordings, manager.machine.alarm.false_alarms_per_week)
    return manager.context.run_refit(job, lambda _: None).bank


def _ingest_whole_event(
    context: CommandContext,
    ingestor: AudioIngestor,
    event: Event,
    clip: Clip,
    quota_bytes: float,
    bank: Bank | None,
) -> None:
    """Stage one recording for each contiguous run of the event's audio. `bank` detects the stops in it."""
    parts = find_parts(context.config.state_dir, event.id)
    clip_end = clip.start + clip.duration_s
    overlap_s = sum(
        max(0, min(clip_end, part.start + part.duration_s) - max(clip.start, part.start)) for part in parts
    )
    # The parts normally repeat the clip, but they are pruned first, and the last may still be in memory.
    clips = parts
    if overlap_s < clip.duration_s - 1:
        clips = [
            clip,
            *(part for part in parts if not clip.start - 1 <= part.start <= clip_end + 1 - part.duration_s),
        ]
    sizes_bytes = np.cumsum([item.path.stat().st_size for item in clips])
    if (count := max(1, int((sizes_bytes <= _QUOTA_FRACTION * quota_bytes).sum()))) < len(clips):
        ingestor.notes.append("The rest of the event would exceed storage.reference_max_mb.")
    errors = []
    for run in _group_contiguous_clips(clips[:count]):
        read_run = partial(_read_clips, run)
        try:
            ingestor.ingest_clip(read_run, next(read_run()).shape[1], f"event {event.id}", event.id)
        except InputError as error:
            errors.append(error)
            continue
        # An event stays open across stops. If the event is itself a stop, the bank refuses it.
        if bank and bank.stop_detector and event.cause != "stopped":
            recording = ingestor.recordings[-1]
            detector = Detector(context.model, bank, recording.channels)
            windows = (window for block in read_run() for window in detector.push_block(block))
            stops = merge_spans((window.start_s, window.end_s) for window in windows if window.off)
            ingestor.recordings[-1] = recording.model_copy(update={"excluded": tuple(stops)})
    if not ingestor.recordings:
        raise errors[0]
    stored_s = sum(recording.duration_s for recording in ingestor.recordings)
    if event.end is None:
        ingestor.notes.append("The event is still open. Mark it again later to learn the rest of it.")
    elif stored_s < event.end - event.start - PART_S:
        ingestor.notes.append(
            f"The event lasted {format_duration(event.end - event.start)}, of which "
            f"{format_duration(stored_s)} were learned. storage.evidence_event_s and storage.evidence_max_mb "
            "limit its stored audio."
        )


def _group_contiguous_clips(clips: Sequence[Clip]) -> list[list[Clip]]:
    runs: list[list[Clip]] = []
    for clip in clips:
        if not runs or abs(runs[-1][-1].start + runs[-1][-1].duration_s - clip.start) > 1 / RATE_HZ:
            runs.append([])
        runs[-1].append(clip)
    return runs


def _read_clips(clips: Sequence[Clip]) -> Iterator[np.ndarray]:
    for clip in clips:
        yield from read_blocks(clip.path)


def _predict_alarm(manager: BankManager, event_id: str) -> bool | None:
    """Return whether a recurrence of a learned event would outlast the on delay; None without a fit."""
    version = manager.store.read_current_version()
    if not (summary := manager.store.read_fit_summary(version)):
        return None
    durations_s = [
        summary["approved"].get(recording.id, 0)
        for recording in version.recordings
        if recording.event == event_id
    ]
    return bool(max(durations_s, default=0) > manager.machine.alarm.on_delay_s)


def _find_event(history: History, machine_id: str, event_id: str | None) -> Event:
    """Return the event with `event_id` or, without one, the latest event that is not a test alarm."""
    if event_id:
        event = history.get_event(event_id)
    else:
        recent_events = history.list_events(machine_id, limit=100)
        event = next((candidate for candidate in reversed(recent_events) if not candidate.test), None)
    if not event:
        requested = f"event {event_id}" if event_id else "events"
        raise EdgeAsdError(f"{machine_id} has no {requested}. `edge-asd events` lists the events.")
    if event.machine != machine_id:
        raise EdgeAsdError(f"Event {event.id} belongs to {event.machine}, not to {machine_id}.")
    if event.test:
        raise EdgeAsdError(f"Event {event.id} was a test alarm, which has no audio to learn.")
    return event


def _wait_for_clip(context: CommandContext, event: Event, on_progress: ProgressCallback) -> Clip:
    """Return the event's clip. A mark can arrive before the clip's post-roll is written, so wait for that."""
    storage = context.config.storage
    may_be_incomplete = context.records_evidence and storage.evidence and event.end is None
    timeout_s = storage.evidence_after_s + _CLIP_WRITE_TIMEOUT_S if may_be_incomplete else 0
    deadline_s = time.monotonic() + timeout_s
    while True:
        clip = find_clip(context.config.state_dir, event.id)
        is_complete = clip and (
            clip.duration_s >= storage.evidence_before_s + storage.evidence_after_s
            or time.time() - clip.path.stat().st_mtime > timeout_s
        )
        if is_complete or time.monotonic() >= deadline_s:
            break
        on_progress("Waiting for the event's clip", 0, 0, "")
        context.check_writable()
        time.sleep(_CLIP_POLL_INTERVAL_S)
    if not clip:
        cause = "it has expired or was never written" if storage.evidence else "storage.evidence is false"
        raise EdgeAsdError(
            f"Event {event.id} has no clip: {cause}. Record the audio with `edge-asd calibrate --minutes`."
        )
    return clip
