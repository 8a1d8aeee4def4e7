"""Dispatches requests to their operations, whether they come from the socket, MQTT or this process."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.audio.arrays import convert_to_blocks
from edge_asd.banks import calibration, exclusion, maintenance, marks
from edge_asd.banks.ingest import AudioSource
from edge_asd.banks.manager import BankManager
from edge_asd.control import requests
from edge_asd.control.alarm_commands import AlarmContext, current_user
from edge_asd.control.callbacks import ClientCallbacks
from edge_asd.control.results import CommandResult
from edge_asd.errors import EdgeAsdError, InputError
from edge_asd.store.banks import list_machine_ids


class CommandHandler:
    """Executes the commands that need no daemon. Thread-safe; changes to one bank are serialized."""

    def __init__(self, context: AlarmContext) -> None:
        self.state_dir = context.config.state_dir
        self._config, self._alarms = context.config, context
        self._managers = {machine.id: BankManager(context, machine) for machine in context.config.machines}

    def execute_command(self, request: requests.Request, callbacks: ClientCallbacks) -> CommandResult:
        """Return the result, or raise EdgeAsdError."""
        user_token = current_user.set(request.by)
        try:
            return self._dispatch_request(request, callbacks)
        except OSError as error:
            raise EdgeAsdError(
                f"{error.filename or 'The command failed'}: {error.strerror or error}."
            ) from error
        finally:
            current_user.reset(user_token)

    def _dispatch_request(self, request: requests.Request, callbacks: ClientCallbacks) -> CommandResult:
        on_progress = callbacks.on_progress
        match request:
            case requests.Calibrate():
                return calibration.calibrate_bank(
                    self._get_manager(request),
                    request.kind,
                    label=request.name,
                    replace=request.replace,
                    capture_s=round(60 * request.minutes, 3) if request.minutes else None,
                    sources=_build_audio_sources(request, callbacks),
                    on_progress=on_progress,
                )
            case requests.Mark():
                return marks.learn_event(
                    self._get_manager(request),
                    request.verdict,
                    event_id=request.event_id,
                    label=request.name,
                    operator_note=request.note,
                    on_progress=on_progress,
                )
            case requests.Undo():
                return maintenance.revert_bank(self._get_manager(request), on_progress, marks_only=True)
            case requests.Revert():
                return maintenance.revert_bank(self._get_manager(request), on_progress, request.to)
            case requests.Forget():
                return maintenance.forget_recordings(self._get_manager(request), request.what, on_progress)
            case requests.Exclude():
                return exclusion.exclude_audio(
                    self._get_manager(request),
                    (request.recording, request.start_s),
                    (request.last_recording or request.recording, request.end_s),
                    request.include,
                    on_progress,
                )
            case requests.Import():
                return maintenance.import_recordings(
                    self._get_manager(request),
                    request.recordings,
                    source=request.source,
                    faults_only=request.faults_only,
                    read_file=callbacks.read_file,
                    on_progress=on_progress,
                )
            case requests.Export():
                machine_ids = (
                    [self._get_manager(request).machine.id]
                    if request.machine
                    else list_machine_ids(self._config)
                )
                return maintenance.export_recordings(
                    self.state_dir, machine_ids, request.faults, callbacks.write_output
                )
            case requests.Rebuild():
                return self._get_manager(request).rebuild_bank(on_progress)
            case requests.Events():
                return self._alarms.list_events(request)
            case requests.Acknowledge():
                return self._alarms.acknowledge_event(self._get_manager(request).machine.id, request.event_id)
            case requests.Shelve():
                return self._alarms.shelve_alarm(self._get_manager(request).machine.id, request.duration_s)
            case requests.Resolve():
                return self._alarms.resolve_event(self._get_manager(request).machine.id, request)
        raise EdgeAsdError("This command needs the running service.")

    def _get_manager(self, request: requests.Request) -> BankManager:
        machine_id = request.machine or self._config.get_single_machine().id
        if machine_id not in self._managers:
            raise EdgeAsdError(
                f"The running service has no machine {machine_id!r}. It has: {', '.join(self._managers)}. "
                "If the config has changed, reload the service."
            )
        return self._managers[machine_id]


def _parse_samples(chunk: bytes, upload: requests.Upload) -> np.ndarray:
    if len(chunk) % (frame_bytes := 4 * upload.channels):
        raise InputError(
            f"{upload.source}: a chunk has {len(chunk)} bytes, expected a multiple of {frame_bytes}."
        )
    return np.frombuffer(chunk, np.float32).reshape(-1, upload.channels)


def _build_audio_sources(request: requests.Calibrate, callbacks: ClientCallbacks) -> list[AudioSource]:
    def read_blocks(file_index: int) -> Iterator[np.ndarray]:
        upload = request.files[file_index]
        arrays = (_parse_samples(chunk, upload) for chunk in callbacks.read_file(file_index))
        return convert_to_blocks(upload.source, arrays, RATE_HZ)  # Rejects NaN and out-of-range samples.

    return [
        AudioSource(upload.source, upload.channels, upload.duration_s, partial(read_blocks, file_index))
        for file_index, upload in enumerate(request.files)
    ]
