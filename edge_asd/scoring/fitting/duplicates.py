"""Detects audio that repeats earlier audio: copies, overlapping cuts and loops.

A duplicate would be the nearest neighbour of its held-out original, and would lower the threshold.

A hash table of waveform landmarks proposes lags, and the phase coherence at each lag decides. Every
time-frequency cell has the same weight in it, so it measures the random noise between a machine's tones and
impacts, which only a copy repeats.
"""

from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator

import numpy as np
from scipy import fft

from edge_asd.audio import RATE_HZ
from edge_asd.scoring.references import Reference

CHUNK_SAMPLES = 16 * RATE_HZ

# Landmarks are envelope peaks of the whitened band that lossy codecs and low sample rates preserve best.
_LANDMARK_BAND_HZ = (200, 1800)
_WHITENING_BIN_COUNT = 256
_DECIMATION = 2
# Queries are denser than insertions, so they include a stored peak at any offset and despite codec noise.
_QUERIES_PER_S, _QUERIES_PER_INSERTION = 16, 8
# The table takes 16 MB, and has as many slots as 6 days have insertions. Collisions overwrite.
_KEY_BITS, _SIGNATURE_BITS = 20, 64
_PROBED_BIT_COUNT = 4  # A query tries every value of its least reliable key bits.
_MAX_SIGNATURE_DISTANCE = 14  # Unrelated signatures are this close with a probability of 4e-6.
_TAP_OFFSETS = 23 * np.setdiff1d(np.arange(-21, 22), [0])  # Decimated samples; two bits per tap.
_MAX_LAGS_PER_CHUNK = 4
_MIN_LAG_SAMPLES, _LAG_TOLERANCE_SAMPLES = 160, 4

_COHERENCE_LOW_HZ, _COHERENCE_BAND_HZ, _COHERENCE_BAND_COUNT = 125, 250, 9
# Short frames resolve the pauses between impacts, and long frames the gaps between harmonics.
_SHORT_FRAME_SAMPLES, _LONG_FRAME_S = 640, 4
_MIN_MATCH_S = 2
# Codecs at 24 kbit/s give a mean over the bands of 0.84 or more, and at least 0.6 in every band. Recordings
# that share a background 6 dB above the machine give a mean of up to 0.78.
_MIN_TYPICAL_COHERENCE = 0.81
# For a single second or run, whose estimate varies more.
_MIN_MEAN_COHERENCE, _MIN_BAND_COHERENCE = 0.77, 0.5


class DuplicateDetector:
    """Compares the close channel of each recording with all earlier audio, in constant memory."""

    def __init__(self) -> None:
        self._signatures = np.zeros(1 << _KEY_BITS, np.uint64)
        # A position is a sample index in the concatenation of the recordings. 0 marks an empty slot.
        self._positions = np.zeros(1 << _KEY_BITS, np.int64)
        self._references: list[Reference] = []
        self._start_positions: list[int] = []
        self._position = 0
        self._previous_lags: list[int] = []

    def start_reference(self, reference: Reference) -> None:
        self._references.append(reference)
        self._start_positions.append(self._position)

    def push_block(self, chunk: np.ndarray) -> np.ndarray:
        """Return bool (whole seconds,): True where `chunk` is a duplicate or digital silence.

        chunk: the next item of `split_chunks` for the current reference.
        """
        audio = np.ascontiguousarray(chunk[: len(chunk) // RATE_HZ * RATE_HZ, 0], np.float32)
        is_duplicate = np.ptp(audio.reshape(-1, RATE_HZ), axis=1) == 0
        if not is_duplicate.all():
            lags = dict.fromkeys([*self._previous_lags, *self._propose_lags(audio)])
            self._previous_lags = []
            for lag in lags:
                is_match = _match_seconds(audio, self._read_audio(self._position - lag, len(audio)))
                if is_match[-1]:
                    self._previous_lags = [lag]
                if (is_duplicate := is_duplicate | is_match).all():
                    break
        self._position += len(chunk)
        return is_duplicate

    def _propose_lags(self, audio: np.ndarray) -> list[int]:
        """Insert the landmarks of `audio`, and return the lags at which most of them occurred before."""
        offsets, strengths, soft_bits = _extract_landmarks(audio)
        positions, bits = self._position + offsets, soft_bits > 0
        signatures = np.packbits(bits[:, _KEY_BITS:], axis=1).view(np.uint64)[:, 0]
        keys = (bits[:, :_KEY_BITS] @ (1 << np.arange(_KEY_BITS)))[:, None]
        for bit_indices in np.abs(soft_bits[:, :_KEY_BITS]).argsort(axis=1).T[:_PROBED_BIT_COUNT]:
            keys = np.concatenate([keys, keys ^ (1 << bit_indices[:, None])], axis=1)
        lags = self._look_up_lags(keys, signatures, positions)
        groups = strengths.reshape(-1, _QUERIES_PER_INSERTION)
        rows = groups.argmax(axis=1) + _QUERIES_PER_INSERTION * np.arange(len(groups))
        self._signatures[keys[rows, 0]], self._positions[keys[rows, 0]] = signatures[rows], positions[rows]
        lags += self._look_up_lags(keys, signatures, positions)  # A loop that is shorter than the chunk.
        votes: Counter[int] = Counter()
        cluster_lag = 0
        for lag in sorted(lags):
            cluster_lag = cluster_lag if lag - cluster_lag <= _LAG_TOLERANCE_SAMPLES else lag
            votes[cluster_lag] += 1
        return [lag for lag, _ in votes.most_common(_MAX_LAGS_PER_CHUNK)]

    def _look_up_lags(self, keys: np.ndarray, signatures: np.ndarray, positions: np.ndarray) -> list[int]:
        """keys: (landmarks, probes). signatures, positions: (landmarks,)."""
        rows, columns = np.nonzero(self._positions[keys])
        slots = keys[rows, columns]
        differences = (self._signatures[slots] ^ signatures[rows]).view(np.uint8)
        distances = np.unpackbits(differences).reshape(-1, _SIGNATURE_BITS).sum(axis=1)
        lags = np.abs(positions[rows] - self._positions[slots])
        return lags[(distances <= _MAX_SIGNATURE_DISTANCE) & (lags >= _MIN_LAG_SAMPLES)].tolist()

    def _read_audio(self, position: int, sample_count: int) -> np.ndarray:
        """Return `sample_count` samples from `position`, with zeros before the first recording."""
        audio = np.zeros(sample_count, np.float32)
        first_index = max(0, bisect_right(self._start_positions, position) - 1)
        for index in range(first_index, bisect_right(self._start_positions, position + sample_count - 1)):
            start = position - self._start_positions[index]
            samples = self._references[index].read_samples(max(0, start), start + sample_count)[:, 0]
            audio[max(0, -start) :][: len(samples)] = samples
        return audio


def split_chunks(blocks: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Regroup blocks (samples, channels) into chunks of CHUNK_SAMPLES. The last one can be shorter."""
    parts: list[np.ndarray] = []
    missing_count = CHUNK_SAMPLES
    for block in blocks:
        while len(block) >= missing_count:
            yield np.concatenate([*parts, block[:missing_count]])
            parts, block, missing_count = [], block[missing_count:], CHUNK_SAMPLES
        if len(block):
            parts.append(block)
            missing_count -= len(block)
    if parts:
        yield np.concatenate(parts)


def _extract_landmarks(audio: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the sample offsets (n,), strengths (n,) and soft bits (n, bits) of the landmarks in `audio`.

    The bits are the phases around a peak relative to its own, which do not depend on gain or polarity.
    """
    low_bin, high_bin = (hz * len(audio) // RATE_HZ for hz in _LANDMARK_BAND_HZ)
    band_count = (high_bin - low_bin) // _WHITENING_BIN_COUNT
    bands = fft.rfft(audio)[low_bin:][: band_count * _WHITENING_BIN_COUNT].reshape(band_count, -1)
    bands /= np.sqrt(np.square(np.abs(bands)).mean(axis=1, keepdims=True)) + np.float32(1e-20)
    analytic = fft.ifft(bands.ravel(), len(audio) // _DECIMATION)
    cells = np.abs(analytic).reshape(_QUERIES_PER_S * len(audio) // RATE_HZ, -1)
    peaks = cells.argmax(axis=1) + cells.shape[1] * np.arange(len(cells))
    # Undo the shift to baseband, whose frequency depends on the chunk's length.
    carrier = np.exp(2j * np.pi * low_bin * _TAP_OFFSETS / len(analytic))
    taps = analytic.take(peaks[:, None] + _TAP_OFFSETS, mode="wrap") * carrier * analytic[peaks, None].conj()
    return _DECIMATION * peaks, cells.max(axis=1), taps.view(float)


def _match_seconds(audio: np.ndarray, earlier_audio: np.ndarray) -> np.ndarray:
    """Return bool (seconds,): True where `audio` is a copy of `earlier_audio`."""
    pair = np.stack([audio, earlier_audio]).reshape(2, -1, RATE_HZ)
    coherence = _compute_coherence(pair.reshape(2, pair.shape[1], -1, _SHORT_FRAME_SAMPLES))
    is_related = coherence.mean(axis=1) >= _MIN_BAND_COHERENCE
    # A shared background can dominate its loudest seconds, but a copy is coherent throughout.
    if not is_related.any() or np.median(coherence[is_related].mean(axis=1)) < _MIN_TYPICAL_COHERENCE:
        return np.zeros(len(coherence), bool)
    is_match = _is_coherent(coherence)
    for start_s, end_s in find_runs(is_match):
        frame_s = min(_LONG_FRAME_S, end_s - start_s)
        frames = pair[:, start_s : end_s - (end_s - start_s) % frame_s].reshape(2, 1, -1, frame_s * RATE_HZ)
        is_match[start_s:end_s] = frame_s >= _MIN_MATCH_S and _is_coherent(_compute_coherence(frames)[0])
    return is_match


def _compute_coherence(frames: np.ndarray) -> np.ndarray:
    """Return (n, bands) in [0, 1]: the phase coherence of the pair in `frames` (2, n, frames, samples)."""
    frame_samples = frames.shape[-1]
    low_bin, bin_count = (hz * frame_samples // RATE_HZ for hz in (_COHERENCE_LOW_HZ, _COHERENCE_BAND_HZ))
    spectra = fft.rfft(frames * np.hanning(frame_samples).astype(np.float32))
    phasors = spectra[..., low_bin : low_bin + _COHERENCE_BAND_COUNT * bin_count]
    phasors /= np.abs(phasors) + np.float32(1e-20)
    products = (phasors[0] * phasors[1].conj()).mean(axis=1)
    return np.abs(products.reshape(len(products), -1, bin_count).mean(axis=2))


def _is_coherent(coherence: np.ndarray) -> np.ndarray:
    """Recordings that share only their background noise differ in the bands that the machine dominates."""
    return (coherence.mean(axis=-1) >= _MIN_MEAN_COHERENCE) & (coherence.min(axis=-1) >= _MIN_BAND_COHERENCE)


def find_runs(mask: np.ndarray) -> list[list[int]]:
    """Return [start, stop] of each run of True in `mask` (n,)."""
    return np.flatnonzero(np.diff(mask, prepend=False, append=False)).reshape(-1, 2).tolist()
