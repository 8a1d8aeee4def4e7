"""Fits a SpectrumBaseline in one pass over the references, by clustering their segments online."""

import numpy as np

from edge_asd.audio.analysis import (
    THIRD_OCTAVE_EDGES_HZ,
    compute_difference_powers,
    compute_envelopes,
    compute_fine_spectrum,
    compute_power_spectrum,
    convert_to_db,
    sum_bands,
)
from edge_asd.audio.hops import HOP_SAMPLES, HopBuffer
from edge_asd.scoring.baseline import (
    MIN_SEGMENT_S,
    SEGMENT_S,
    OperatingPoint,
    SpectrumBaseline,
    compute_signature_db,
    measure_envelopes,
    widen_peaks,
)
from edge_asd.scoring.references import Reference

_MAX_OPERATING_POINTS = 16
_CLUSTER_RADIUS_DB = 3.0  # RMS over the signature's bands.
# A segment whose first and last seconds differ by more than this contains a start or a stop.
_MAX_LEVEL_STEP_DB = 6.0
_MIN_STEADY_SEGMENTS = 3
_SILENCE_DBFS = -120.0


class _RunningStatistics:
    """The elementwise minimum, mean and maximum of linear powers."""

    def __init__(self) -> None:
        self.count = 0

    def add_sample(self, power: np.ndarray, power_for_minimum: np.ndarray) -> None:
        if not self.count:
            self._minimum, self._total, self._maximum = power_for_minimum, np.zeros(power.shape), power
        self._minimum = np.minimum(self._minimum, power_for_minimum)
        self._maximum = np.maximum(self._maximum, power)
        self._total += power
        self.count += 1

    @property
    def mean(self) -> np.ndarray:
        return self._total / self.count

    def stack_db(self) -> np.ndarray:
        return convert_to_db(np.stack([self._minimum, self.mean, self._maximum])).astype(np.float16)


class _Cluster:
    def __init__(self, label: str | None) -> None:
        self.label = label
        self.spectrum, self._envelope, self._peak = (_RunningStatistics() for _ in range(3))
        self._band_moments = np.zeros((2, len(THIRD_OCTAVE_EDGES_HZ) - 1))

    def add_segment(self, audio: np.ndarray, fine_power: np.ndarray) -> None:
        self.spectrum.add_sample(fine_power, widen_peaks(fine_power))
        self.signature_db = compute_signature_db(self.spectrum.mean)
        band_db = convert_to_db(sum_bands(fine_power, THIRD_OCTAVE_EDGES_HZ)).astype(float)
        self._band_moments += band_db, np.square(band_db)
        # Demodulation is ten times as expensive as the spectrum, so it samples at growing intervals.
        if self.spectrum.count > self._envelope.count**2:
            envelope_power, peak_power = measure_envelopes(compute_envelopes(audio))
            self._envelope.add_sample(envelope_power, widen_peaks(envelope_power))
            self._peak.add_sample(peak_power, peak_power)

    def compute_distance_db(self, signature_db: np.ndarray) -> float:
        return float(np.sqrt(np.square(signature_db - self.signature_db).mean()))

    def build_operating_point(self) -> OperatingPoint:
        mean_db, mean_square_db = self._band_moments / self.spectrum.count
        band_std_db = np.sqrt(np.maximum(mean_square_db - np.square(mean_db), 0)).astype(np.float32)
        statistics = self.spectrum.stack_db(), self._envelope.stack_db(), self._peak.stack_db()
        return OperatingPoint(self.label, *statistics, band_std_db)


def _assign_segment(clusters: list[_Cluster], audio: np.ndarray, label: str | None) -> None:
    fine_power = compute_fine_spectrum(audio)
    signature_db = compute_signature_db(fine_power)

    def get_distance_db(cluster: _Cluster) -> float:
        return cluster.compute_distance_db(signature_db)

    nearest = min(
        (cluster for cluster in clusters if cluster.label == label), key=get_distance_db, default=None
    )
    if nearest is None or get_distance_db(nearest) > _CLUSTER_RADIUS_DB:
        singleton = next((cluster for cluster in clusters if cluster.spectrum.count == 1), None)
        if singleton and len(clusters) >= _MAX_OPERATING_POINTS:
            clusters.remove(singleton)
        if nearest is None or len(clusters) < _MAX_OPERATING_POINTS:
            clusters.append(nearest := _Cluster(label))
    nearest.add_segment(audio, fine_power)


class _ChannelStatistics:
    """The spectrum is sampled in one second of each segment, and in its quietest second."""

    def __init__(self) -> None:
        self.power, self._noise_power = _RunningStatistics(), _RunningStatistics()
        self._levels_dbfs: list[np.ndarray] = []
        self._quietest_power: list[np.ndarray] = []
        self._min_differences: dict[bool, list[float]] = {}

    def add_segment(self, seconds: np.ndarray, levels_dbfs: np.ndarray, is_noise: bool) -> None:
        power, quietest_power = compute_power_spectrum(
            seconds[[len(seconds) // 2, int(levels_dbfs.argmin())]].T
        )
        (self._noise_power if is_noise else self.power).add_sample(power, power)
        min_difference = float(compute_difference_powers(seconds[levels_dbfs.argmin()]).min())
        self._min_differences.setdefault(is_noise, []).append(min_difference)
        if not is_noise:
            self._levels_dbfs.append(levels_dbfs)
            self._quietest_power.append(quietest_power)

    def summarize_db(self) -> tuple[np.ndarray, ...]:
        """Return this channel's rows of power_db, quiet_power_db, level_dbfs and min_difference_db."""
        percentiles_dbfs = np.percentile(np.concatenate(self._levels_dbfs), (5, 50, 95))
        is_quiet = [levels_dbfs.min() <= percentiles_dbfs[0] for levels_dbfs in self._levels_dbfs]
        quiet_power = np.array(self._quietest_power)[is_quiet].mean(axis=0)
        if self._noise_power.count:
            quiet_power = np.minimum(quiet_power, self._noise_power.mean)
        min_difference = np.array(min(np.percentile(values, 5) for values in self._min_differences.values()))
        return (
            convert_to_db(self.power.mean),
            convert_to_db(quiet_power),
            percentiles_dbfs,
            convert_to_db(min_difference),
        )


class BaselineFitter:
    def __init__(self) -> None:
        self._reference: Reference | None = None
        self._hop_buffer = HopBuffer()
        self._pending_hops: list[np.ndarray] = []
        self._steady_clusters: list[_Cluster] = []
        self._transition_clusters: list[_Cluster] = []
        self._background = _RunningStatistics()
        self._channels = _ChannelStatistics(), _ChannelStatistics()

    def push_block(self, reference: Reference, block: np.ndarray) -> None:
        """Add the next block (samples, channels) of a normal or noise reference."""
        if reference is not self._reference:
            self._flush_segment()
            self._reference, self._hop_buffer = reference, HopBuffer()
        channel_count = min(block.shape[1], 2)
        for hop in self._hop_buffer.push_block(block[:, :2]).reshape(-1, HOP_SAMPLES, channel_count):
            self._pending_hops.append(hop.T.copy())
            if len(self._pending_hops) == SEGMENT_S:
                self._flush_segment()

    def build_baseline(self) -> SpectrumBaseline | None:
        """Return None if no normal reference has MIN_SEGMENT_S of audio."""
        self._flush_segment()
        clusters = self._steady_clusters
        if self._background.count:
            # Stops are no operating point, unless the machine is inaudible against the background noise.
            background_db = compute_signature_db(self._background.mean)
            clusters = [
                cluster
                for cluster in clusters
                if cluster.compute_distance_db(background_db) > _CLUSTER_RADIUS_DB
            ]
        if sum(cluster.spectrum.count for cluster in clusters) < _MIN_STEADY_SEGMENTS:
            clusters = self._steady_clusters + self._transition_clusters
        # A single segment is a passing noise, and has no variance.
        clusters = [cluster for cluster in clusters if cluster.spectrum.count > 1] or clusters
        if not clusters:
            return None
        rows = [channel.summarize_db() for channel in self._channels if channel.power.count]
        power_db, quiet_power_db, level_dbfs, min_difference_db = (
            np.array(row, np.float32) for row in zip(*rows, strict=True)
        )
        operating_points = [cluster.build_operating_point() for cluster in clusters]
        return SpectrumBaseline(power_db, quiet_power_db, level_dbfs, min_difference_db, operating_points)

    def _flush_segment(self) -> None:
        hops, self._pending_hops = self._pending_hops, []
        if not self._reference or len(hops) < MIN_SEGMENT_S:
            return
        audio = np.stack(hops, axis=1)  # (channels, seconds, HOP_SAMPLES)
        levels_dbfs = convert_to_db(audio.var(axis=2))
        if np.median(levels_dbfs[0]) < _SILENCE_DBFS:
            return
        is_noise = self._reference.kind == "noise"
        for channel, seconds, channel_levels_dbfs in zip(self._channels, audio, levels_dbfs, strict=False):
            channel.add_segment(seconds, channel_levels_dbfs, is_noise)
        if is_noise:
            fine_power = compute_fine_spectrum(audio[0].ravel())
            self._background.add_sample(fine_power, fine_power)
            return
        is_steady = abs(levels_dbfs[0, 0] - levels_dbfs[0, -1]) <= _MAX_LEVEL_STEP_DB
        clusters = self._steady_clusters if is_steady else self._transition_clusters
        _assign_segment(clusters, audio[0].ravel(), self._reference.label)
