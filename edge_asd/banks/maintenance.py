"""Operations that revert or remove recordings, and that export and import banks and faults."""

import io
import math
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import IO, Any, cast

from edge_asd.banks.calibration import add_recordings
from edge_asd.banks.listing import list_changed_marks
from edge_asd.banks.manager import BankManager
from edge_asd.banks.refit import NotCalibratedError, select_excerpts
from edge_asd.banks.results import BankResult, ExportResult, IngestResult
from edge_asd.errors import EdgeAsdError
from edge_asd.store.archive import Contents, write_archive
from edge_asd.store.banks import BankStore, CorruptDataError
from edge_asd.store.reference_audio import RecordingStager, read_excerpt, verify_recording
from edge_asd.store.versions import (
    Recordings,
    Version,
    filter_by_kind,
    get_channel_count,
    get_required_format,
    remove_orphaned_peers,
)
from edge_asd.utils.progress import ProgressCallback

_PEER_AUDIO_S = 120
_PEER_EXCERPT_S = 30


def revert_bank(
    manager: BankManager,
    on_progress: ProgressCallback,
    version_number: int | None = None,
    marks_only: bool = False,
) -> BankResult:
    """Restore `version_number`, or undo the last change. This creates a version, so it can be reverted too.

    marks_only: reject the operation unless only the marks of events change.
    """
    store = manager.store
    with manager.lock_bank():
        current = _read_current_or_empty_version(store)
        if current.undo_to is None and (version_number is None or not current.number):
            raise EdgeAsdError(f"The bank of {store.machine_id} has no change to undo.")
        target = store.read_version((current.undo_to or 0) if version_number is None else version_number)
        if marks_only and not list_changed_marks(current, target):
            raise EdgeAsdError(
                "The last change was not the mark of an event. Undo it on the box, with `edge-asd bank undo`."
            )
        description = f"back to version {target.number}"
        return manager.create_version(
            current.recordings, target.recordings, description, target.undo_to, on_progress
        )


def forget_recordings(manager: BankManager, selector: str, on_progress: ProgressCallback) -> BankResult:
    """Remove the recordings whose id, event, label, source or kind equals `selector`."""
    with manager.lock_bank():
        current = manager.store.read_current_version()
        # Only the most specific matching field counts: a mode named "noise" is not the noise reference.
        for field_name in ("id", "event", "label", "source", "kind"):
            retained = remove_orphaned_peers(
                tuple(
                    recording
                    for recording in current.recordings
                    if getattr(recording, field_name) != selector
                )
            )
            if removed_count := len(current.recordings) - len(retained):
                description = f"forgot {selector!r} ({removed_count} recording{'s' * (removed_count > 1)})"
                return manager.create_version(
                    current.recordings, retained, description, current.number, on_progress, validate=True
                )
    raise EdgeAsdError(
        f"The bank of {manager.machine.id} has no recording, mode or fault {selector!r}. "
        "`edge-asd bank list --recordings` shows its recordings."
    )


class _CallbackWriter(io.RawIOBase):
    """A non-seekable binary file that passes its data to a callback."""

    def __init__(self, write_output: Callable[[bytes], object]) -> None:
        self._write_output = write_output

    def write(self, chunk: Any) -> int:
        self._write_output(bytes(chunk))
        return len(chunk)


def export_recordings(
    state_dir: Path,
    machine_ids: Sequence[str],
    fault_names: Sequence[str],
    write_output: Callable[[bytes], object],
) -> ExportResult:
    """Write an export of the current versions or, with `fault_names`, of those faults and their peers."""
    requested_faults = set(fault_names)
    exported: dict[str, Recordings] = {}
    paths: dict[tuple[str, str], Path] = {}
    with tempfile.TemporaryDirectory() as temporary_directory:
        for machine_id in machine_ids:
            store = BankStore(state_dir, machine_id)
            all_recordings = store.read_current_version().recordings
            recordings = _select_faults(all_recordings, requested_faults) if fault_names else all_recordings
            if not recordings:
                continue
            paths |= {
                (machine_id, recording.id): verify_recording(store, recording) for recording in recordings
            }
            if fault_names:
                peer_store = BankStore(Path(temporary_directory), machine_id)
                labels = {recording.label for recording in recordings}
                peers = _create_peers(store, all_recordings, labels, peer_store)
                paths |= {(machine_id, peer.id): peer_store.get_audio_path(peer.id) for peer in peers}
                recordings += peers
            exported[machine_id] = recordings
        exported_faults = {
            fault.name for recordings in exported.values() for fault in filter_by_kind(recordings, "fault")
        }
        if missing_faults := requested_faults - exported_faults:
            raise EdgeAsdError(
                f"--fault: no fault is named {min(missing_faults)!r}. `edge-asd bank list` shows the names."
            )
        if not exported:
            raise EdgeAsdError(f"There is no bank to export in {state_dir}.")
        required_format = max(map(get_required_format, exported.values()))
        contents = Contents(format=required_format, faults_only=bool(fault_names), machines=exported)
        write_archive(cast(IO[bytes], _CallbackWriter(write_output)), contents, paths)
    noun = "faults" if fault_names else "bank" + "s" * (len(exported) > 1)
    return ExportResult(tuple(exported), f"Exported the {noun} of {', '.join(exported)}")


def _select_faults(recordings: Recordings, fault_names: set[str]) -> Recordings:
    """Return the faults named `fault_names`, with the peers that were imported with them."""
    return remove_orphaned_peers(
        tuple(
            recording
            for recording in recordings
            if recording.kind == "peer" or (recording.kind == "fault" and recording.name in fault_names)
        )
    )


def _create_peers(
    store: BankStore, recordings: Recordings, labels: set[str | None], peer_store: BankStore
) -> Recordings:
    """Write excerpts of the normal audio to `peer_store`, and return them once per label.

    Without them, the importing machine would learn the difference between the two machines as the fault.
    """
    normal_recordings = tuple(
        recording for recording in filter_by_kind(recordings, "normal") if not recording.approved
    )
    min_excerpt_s = min([_PEER_EXCERPT_S, *(recording.duration_s for recording in normal_recordings)])
    excerpts = select_excerpts(normal_recordings, _PEER_EXCERPT_S, math.ceil(_PEER_AUDIO_S / min_excerpt_s))
    source, peers = f"normal audio of {store.machine_id}", []
    with RecordingStager(peer_store, math.inf) as stager:
        for recording, start_s, duration_s in excerpts:
            if (audio := read_excerpt(store, recording.id, start_s, duration_s)) is not None:
                peers.append(
                    stager.stage_audio(
                        [audio], recording.channels, kind="peer", source=source, scale=recording.scale
                    )
                )
            if sum(peer.duration_s for peer in peers) >= 2 * _PEER_AUDIO_S:
                break
        stager.commit_recordings(peers)
    return tuple(peer.model_copy(update={"label": label}) for label in labels for peer in peers)


def import_recordings(
    manager: BankManager,
    recordings: Recordings,
    *,
    source: str,
    faults_only: bool,
    read_file: Callable[[int], Iterator[bytes]],
    on_progress: ProgressCallback,
) -> IngestResult:
    """Replace the bank with `recordings` or, if `faults_only`, add them to it.

    read_file: yields the FLAC file of the recording with the given index.
    """
    retained_recordings = manager.store.read_current_version().recordings if faults_only else ()
    if faults_only:
        _validate_fault_import(manager.machine.id, retained_recordings, recordings)
    total_s, completed_s = sum(recording.duration_s for recording in recordings), 0.0
    with manager.create_stager(retained_recordings) as stager:
        for index, recording in enumerate(recordings):
            on_progress("Copying", completed_s, total_s, "")
            stager.stage_file(read_file(index), recording)
            completed_s += recording.duration_s
        if faults_only:
            # The event ids refer to another machine's history.
            faults = [recording.model_copy(update={"event": None}) for recording in recordings]
            return add_recordings(manager, stager, faults, lambda _: False, "imported", on_progress)
        with manager.lock_bank():
            current = _read_current_or_empty_version(manager.store)
            stager.commit_recordings(recordings)
            undo_to = current.number or current.undo_to or 0
            result = manager.create_version(
                current.recordings,
                recordings,
                f"restored from {source}",
                undo_to,
                on_progress,
                keep_marks=True,
            )
            return IngestResult(**vars(result))


def _validate_fault_import(machine_id: str, current_recordings: Recordings, faults: Recordings) -> None:
    if not filter_by_kind(current_recordings, "normal"):
        raise NotCalibratedError.for_machine(machine_id)
    if filter_by_kind(faults, "normal", "noise"):
        raise EdgeAsdError("This export of faults also contains normal or noise recordings. Export it again.")
    if any(fault.channels < get_channel_count(current_recordings) for fault in faults):
        raise EdgeAsdError(f"The fault has 1 channel, but the bank of {machine_id} has 2 (close and far).")


def _read_current_or_empty_version(store: BankStore) -> Version:
    """Return the current version or, if it is corrupt, an empty one whose undo target is the last valid."""
    try:
        return store.read_current_version()
    except CorruptDataError:
        return Version(undo_to=max((version.number for version in store.list_versions()), default=0))
