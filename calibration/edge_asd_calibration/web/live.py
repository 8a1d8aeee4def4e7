"""Live levels, microphone checks and spectrum. All browsers share one audio stream per machine."""

import threading
import time
from collections import deque
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
from pydantic import BaseModel, Field

from edge_asd.audio import RATE_HZ
from edge_asd.audio.analysis import FINE_BIN_WIDTH_HZ, compute_fine_spectrum, convert_to_db
from edge_asd.config.schema import MachineConfig
from edge_asd.control.client import stream_audio
from edge_asd.errors import EdgeAsdError
from edge_asd.messages import Time
from edge_asd.monitor.microphones import MICROPHONE_ROLES, compute_levels_dbfs
from edge_asd.scoring.bank import Bank
from edge_asd.scoring.baseline import MAXIMUM, MINIMUM, SEGMENT_S
from edge_asd.store.banks import BankStore
from edge_asd_calibration.check.capture import MachineCapture
from edge_asd_calibration.check.microphones import check_microphones
from edge_asd_calibration.check.result import Outcome

MAX_STREAMS = 16
IDLE_TIMEOUT_S = 10
_STALE_AFTER_S = 3
_STREAM_DURATION_S = 3600
_RETRY_INTERVAL_S = 2
_CHECK_DURATION_S = 3
_FLOOR_DB = -140
# The first fine bin of each displayed band, from 20 Hz. The bands are evenly spaced on a logarithmic axis.
_BAND_START_BINS = np.unique(np.geomspace(20, RATE_HZ / 2, 400, endpoint=False) // FINE_BIN_WIDTH_HZ).astype(
    int
)


class MicrophoneLevel(BaseModel):
    microphone: Literal["close", "far"]
    channel: int
    rms_dbfs: float
    peak_dbfs: float


class MicrophoneCheck(BaseModel):
    outcome: Outcome
    message: str
    remedy: str | None


class Spectrum(BaseModel):
    """The close microphone over the last 10 s, in dBFS per 4 Hz, and the nearest operating point's range."""

    frequency_hz: list[float]
    level_db: list[float]
    normal_low_db: list[float] | None = None
    normal_high_db: list[float] | None = None
    mode: str | None = None


class LiveData(BaseModel):
    stale: bool = Field(description="No current audio. With a null error, the stream is still starting")
    error: str | None = None
    time: Time | None = None
    levels: list[MicrophoneLevel] = []
    checks: list[MicrophoneCheck] = []
    spectrum: Spectrum | None = None


class _StreamIdleError(Exception):
    """Ends a stream that no browser reads."""


class _LiveStream(threading.Thread):
    """Ends IDLE_TIMEOUT_S after the last `get_data`. Each second is analyzed once, on request."""

    def __init__(self, state_dir: Path, machine_id: str) -> None:
        super().__init__(name=f"live {machine_id}", daemon=True)
        self._state_dir, self._store = state_dir, BankStore(state_dir, machine_id)
        self._chunks: deque[np.ndarray] = deque(maxlen=SEGMENT_S)
        self._lock = threading.Lock()
        self._requested_s = self._received_s = time.monotonic()
        self._error: str | None = None
        self._channels: tuple[int, ...] = ()
        self._data: LiveData | None = None
        self._bank: Bank | None = None
        self._bank_version: int | None = None

    def run(self) -> None:
        machine_id = self._store.machine_id
        with suppress(_StreamIdleError):
            while True:
                try:
                    # The daemon reports the channels when a stream ends, so a short one comes first.
                    for duration_s in 1, _STREAM_DURATION_S:
                        result = stream_audio(self._state_dir, machine_id, duration_s, self._append_chunk)
                        self._channels = result.channels
                except (EdgeAsdError, OSError) as error:
                    self._error, self._channels = str(error), ()
                    time.sleep(_RETRY_INTERVAL_S)
                    self._raise_if_idle()

    def get_data(self, bank_version: int | None) -> LiveData:
        self._requested_s = time.monotonic()
        with self._lock:
            if self._error or self._requested_s - self._received_s > _STALE_AFTER_S:
                return LiveData(stale=True, error=self._error or "No audio arrives from the microphones.")
            if not (self._chunks and (channels := self._channels)):
                return LiveData(stale=True)
            if bank_version != self._bank_version:
                self._bank = self._store.load_newest_fit(self._store.read_version(bank_version or 0))
                self._bank_version, self._data = bank_version, None
            self._data = self._data or analyze_audio(list(self._chunks), channels, self._bank)
            return self._data

    def _append_chunk(self, data: bytes) -> None:
        self._raise_if_idle()
        with self._lock:
            if self._error or time.monotonic() - self._received_s > _STALE_AFTER_S:
                self._chunks.clear()
            self._chunks.append(np.frombuffer(data, np.float32).reshape(RATE_HZ, -1))
            self._received_s, self._error, self._data = time.monotonic(), None, None

    def _raise_if_idle(self) -> None:
        if time.monotonic() - self._requested_s > IDLE_TIMEOUT_S:
            raise _StreamIdleError


class LiveStreams:
    def __init__(self, state_dir: Path) -> None:
        self._state_dir = state_dir
        self._streams: dict[str, _LiveStream] = {}
        self._lock = threading.Lock()

    def get_data(self, machine_id: str, bank_version: int | None) -> LiveData:
        with self._lock:
            self._streams = {key: stream for key, stream in self._streams.items() if stream.is_alive()}
            if not (stream := self._streams.get(machine_id)):
                if len(self._streams) >= MAX_STREAMS:
                    error = f"Live audio of {MAX_STREAMS} machines is open, which is the limit. Close a page."
                    return LiveData(stale=True, error=error)
                stream = self._streams[machine_id] = _LiveStream(self._state_dir, machine_id)
                stream.start()
        return stream.get_data(bank_version)


def analyze_audio(chunks: list[np.ndarray], channels: tuple[int, ...], bank: Bank | None) -> LiveData:
    """chunks: (RATE_HZ, len(channels)) for each of the last seconds, oldest first."""
    chunks = [np.nan_to_num(chunk, posinf=1, neginf=-1) for chunk in chunks]
    rms_dbfs = _round_levels(np.asarray(compute_levels_dbfs(chunks[-1])))
    peak_dbfs = _round_levels(2 * convert_to_db(np.abs(chunks[-1]).max(axis=0)))
    levels = [
        MicrophoneLevel(microphone=role, channel=channel, rms_dbfs=rms, peak_dbfs=peak)
        for role, channel, rms, peak in zip(MICROPHONE_ROLES, channels, rms_dbfs, peak_dbfs, strict=False)
    ]
    machine = MachineConfig(close_channel=channels[0], far_channel=channels[1] if channels[1:] else None)
    results = check_microphones(MachineCapture(machine, chunks[-_CHECK_DURATION_S:]), bank, lambda _: None)
    checks = [MicrophoneCheck.model_validate(result, from_attributes=True) for result in results]
    spectrum = _build_spectrum(np.concatenate(chunks)[:, 0], bank)
    return LiveData(stale=False, time=time.time(), levels=levels, checks=checks, spectrum=spectrum)


def _build_spectrum(signal: np.ndarray, bank: Bank | None) -> Spectrum:
    power = compute_fine_spectrum(signal - signal.mean(), overlap=True)
    spectrum = Spectrum(
        frequency_hz=(_BAND_START_BINS * FINE_BIN_WIDTH_HZ).tolist(),
        level_db=_reduce_bins(convert_to_db(power)),
    )
    if bank and bank.baseline and bank.baseline.operating_points:
        point = bank.baseline.find_operating_point(power)
        spectrum.normal_low_db = _reduce_bins(point.spectrum_db[MINIMUM])
        spectrum.normal_high_db = _reduce_bins(point.spectrum_db[MAXIMUM])
        spectrum.mode = point.label
    return spectrum


def _reduce_bins(fine_db: np.ndarray) -> list[float]:
    """The maximum of each band, so that a narrow tone keeps its level."""
    return _round_levels(np.maximum.reduceat(fine_db, _BAND_START_BINS))


def _round_levels(levels_db: np.ndarray) -> list[float]:
    return list(np.fmax(levels_db.astype(float), _FLOOR_DB).round(1).tolist())
