"""Adds audio from files or from the sound card to a bank."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.audio.arrays import convert_to_blocks
from edge_asd.banks.ingest import AudioIngestor, AudioSource
from edge_asd.banks.manager import BankManager
from edge_asd.banks.refit import NotCalibratedError
from edge_asd.banks.results import IngestResult
from edge_asd.errors import EdgeAsdError
from edge_asd.scoring.bank import Bank
from edge_asd.scoring.fitting.bank import MIN_NORMAL_S
from edge_asd.scoring.format_mismatch import create_format_validator
from edge_asd.store.reference_audio import RecordingStager
from edge_asd.store.versions import (
    Recording,
    RecordingKind,
    Recordings,
    filter_by_kind,
    get_channel_count,
    remove_orphaned_peers,
)
from edge_asd.utils.formatting import format_duration
from edge_asd.utils.progress import ProgressCallback


def calibrate_bank(
    manager: BankManager,
    kind: RecordingKind,
    *,
    label: str | None,
    replace: bool,
    capture_s: float | None,
    sources: Sequence[AudioSource],
    on_progress: ProgressCallback,
) -> IngestResult:
    """Add `capture_s` of live audio or, if that is None, `sources`.

    replace: remove the existing recordings of this `kind`; with a `label`, only those that have it.
    """

    def is_replaced(recording: Recording) -> bool:
        return replace and recording.kind == kind and label in (None, recording.label)

    context, machine = manager.context, manager.machine
    current_recordings = manager.store.read_current_version().recordings
    retained_recordings = tuple(recording for recording in current_recordings if not is_replaced(recording))
    normal_recordings = filter_by_kind(retained_recordings, "normal")
    if kind == "fault" and not normal_recordings:
        raise NotCalibratedError.for_machine(machine.id)
    with ExitStack() as stack:
        stager = stack.enter_context(manager.create_stager(retained_recordings))
        ingestor = AudioIngestor(stager, on_progress, context.model.window_s, kind, label)
        if capture_s is None:
            if normal_recordings:
                bank = manager.store.load_fit(current_recordings, context.model.fingerprint)
                sources = [_add_format_validation(source, bank) for source in sources]
            ingestor.ingest_files(sources, 1 if kind == "noise" else get_channel_count(retained_recordings))
        else:
            min_s = MIN_NORMAL_S if kind == "normal" and not normal_recordings else context.model.window_s
            if capture_s < min_s:
                raise EdgeAsdError(
                    f"Too little audio: --minutes gives {capture_s:g} s, expected at least "
                    f"{format_duration(min_s)}."
                )
            # Keep capturing until the new bank is active, so that a new mode cannot alarm during the refit.
            blocks = stack.enter_context(context.capture_audio(machine, calibrating=kind != "fault"))
            ingestor.ingest_stream(
                blocks, machine.channels, capture_s, lambda: context.is_machine_stopped(machine.id)
            )
        if kind == "normal":
            ingestor.notes += _check_far_channel(
                (*normal_recordings, *ingestor.recordings), len(machine.channels)
            )
        return add_recordings(
            manager,
            stager,
            ingestor.recordings,
            is_replaced,
            "recalibrated with" if replace else "added",
            on_progress,
            problems=ingestor.problems,
            notes=ingestor.notes,
        )


def _add_format_validation(source: AudioSource, bank: Bank | None) -> AudioSource:
    """Otherwise the missing bands of a recording would be learned as a property of the machine."""

    def read_blocks() -> Iterator[np.ndarray]:
        validate_block = create_format_validator(source.name, bank)
        return convert_to_blocks(source.name, source.read_blocks(), RATE_HZ, validate_block=validate_block)

    return dataclasses.replace(source, read_blocks=read_blocks)


def add_recordings(
    manager: BankManager,
    stager: RecordingStager,
    recordings: Sequence[Recording],
    is_replaced: Callable[[Recording], bool],
    verb: str,
    on_progress: ProgressCallback,
    *,
    problems: Sequence[str] = (),
    notes: Sequence[str] = (),
    operator_note: str | None = None,
) -> IngestResult:
    """Create a version that adds the staged `recordings`, and omits those for which `is_replaced` is true.

    verb: the first words of the version's description.
    """
    problems, notes = list(problems), list(notes)
    if manager.context.model.manifest.scorer == "direct" and any(
        recording.kind == "fault" or recording.approved for recording in recordings
    ):
        notes.append(
            "This model computes its own score, which the bank cannot change. The audio is stored: "
            "adapt the model to it with edge-asd-export."
        )
    with manager.lock_bank():
        current = manager.store.read_current_version()
        retained = tuple(recording for recording in current.recordings if not is_replaced(recording))
        by_identity = {recording.identity: recording for recording in remove_orphaned_peers(retained)}
        added = []
        for recording in recordings:
            # A duplicate would be the nearest neighbour of the held-out original, and lower the threshold.
            if not (existing := by_identity.get(recording.identity)):
                by_identity[recording.identity] = recording
                if recording.kind != "peer":
                    added.append(recording)
            elif existing.role != recording.role:
                problems.append(
                    f"{recording.source}: is in the bank already, as {existing.role}. "
                    f"If that is wrong, run `edge-asd bank forget {existing.id}` first."
                )
            elif existing.kind != "peer":
                notes.append(f"{recording.source}: is in the bank already ({existing.source}).")
        stager.commit_recordings(recordings)
        new_recordings = remove_orphaned_peers(tuple(by_identity.values()))
        if not added and (problems or not recordings):
            raise EdgeAsdError("\n".join(["Nothing was learned.", *problems, *notes]))
        if not added or set(new_recordings) == set(current.recordings):
            reason = f"{manager.machine.id}: nothing is new (bank version {current.number})"
            result, kind = dataclasses.replace(manager.rebuild_bank(on_progress), reason=reason), None
        else:
            kind = added[0].kind
            try:
                result = manager.create_version(
                    current.recordings,
                    new_recordings,
                    f"{verb} {_describe_recordings(added)}",
                    current.number,
                    on_progress,
                    validate=True,
                    operator_note=operator_note,
                )
            except EdgeAsdError as error:
                raise EdgeAsdError("\n".join([str(error), *problems])) from None
    return IngestResult(**vars(result), kind=kind, problems=tuple(problems), notes=tuple(notes))


def _describe_recordings(recordings: Sequence[Recording]) -> str:
    sources = {recording.source for recording in recordings}
    source = recordings[0].source if len(sources) == 1 else f"{len(recordings)} recordings"
    duration = format_duration(sum(recording.duration_s for recording in recordings))
    roles = ", ".join(dict.fromkeys(recording.role for recording in recordings))
    return f"{duration} of {roles} from {source}"


def _check_far_channel(normal_recordings: Recordings, configured_channel_count: int) -> list[str]:
    """Return a warning if a far microphone is available, but the bank cannot use it."""
    channel_counts = [configured_channel_count, *(recording.channels for recording in normal_recordings)]
    if get_channel_count(normal_recordings) == 1 and max(channel_counts) == 2:
        return [
            "The bank uses only the close microphone, because some of its normal audio has no far channel. "
            "`calibrate normal --replace` discards the earlier audio."
        ]
    return []
