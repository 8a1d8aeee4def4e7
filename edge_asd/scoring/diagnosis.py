"""Measures how audio differs from the nearest normal operating point. It identifies no cause."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from edge_asd.audio.analysis import (
    BIN_WIDTH_HZ,
    ENVELOPE_BANDS_HZ,
    ENVELOPE_BIN_WIDTH_HZ,
    ENVELOPE_RATE_HZ,
    FINE_BIN_WIDTH_HZ,
    OCTAVE_EDGES_HZ,
    THIRD_OCTAVE_EDGES_HZ,
    compute_envelopes,
    compute_fine_spectrum,
    convert_to_db,
    convert_to_power,
    sum_bands,
)
from edge_asd.messages import Finding
from edge_asd.models.frontend.prominence import compute_prominence
from edge_asd.scoring.baseline import (
    FREQUENCY_TOLERANCE,
    MAXIMUM,
    MEAN,
    MINIMUM,
    PEAK_FRAME_SAMPLES,
    PEAK_HALF_WIDTH_BINS,
    OperatingPoint,
    SpectrumBaseline,
    measure_envelopes,
    smooth_envelopes,
    widen_peaks,
)

MAX_FINDINGS = 3
_MAX_TONES = 2
_MIN_TONE_HZ = 20
# A change must exceed the range of the normal segments by this margin: a factor of two in power.
_MARGIN_DB = 3.0
# Minimum prominence of a peak. Noise reaches about 2 dB in the 79 averaged frames of a 10 s fine spectrum,
# and 6 dB in the 9 frames of an envelope spectrum.
_TONE_PROMINENCE_DB, _ENVELOPE_PROMINENCE_DB = 5.0, 8.0
# Slower impacts are resolved individually in the time domain.
_MIN_ENVELOPE_HZ = 3.0
# The second harmonic of the power envelope is at most -12 dB for sinusoidal modulation, 0 dB for impulses.
_IMPACT_HARMONIC_DB = -8.0
_PEAK_FRAME_S = PEAK_FRAME_SAMPLES / ENVELOPE_RATE_HZ
_RINGING_S = 0.1  # Echoes and ringing within this time belong to one impact.
_MAX_TRANSIENT_DUTY = 0.25
_MAX_INTERVAL_JITTER = 0.15
_MIN_NOISE_CHANGE_DB, _NOISE_STD_COUNT = 2.0, 3.0
# The machine is at least 10 dB weaker at the far microphone, and ambient sound is about equal at both.
_MIN_AMBIENT_RATIO = 0.5
_MAX_PITCH_RATIO = 1.25
_MIN_PITCH_MATCH = 0.7  # Above 1/2, so that one of two tones cannot match by chance.


class Diagnosis(NamedTuple):
    findings: tuple[Finding, ...]
    level_change_db: float


def diagnose_audio(audio: np.ndarray, baseline: SpectrumBaseline) -> Diagnosis:
    """audio: float32 (samples, channels), close microphone first, in whole seconds, MIN_SEGMENT_S or more."""
    close_audio = np.ascontiguousarray(audio[:, 0])
    power = compute_fine_spectrum(close_audio, overlap=True)
    point = baseline.find_operating_point(power)
    findings = _Comparison(close_audio, power, point).list_findings()
    if audio.shape[1] > 1 and len(baseline.power_db) > 1:
        far_power = compute_fine_spectrum(np.ascontiguousarray(audio[:, 1]))
        coarse_hz, fine_hz = (
            np.arange(baseline.power_db.shape[1]) * BIN_WIDTH_HZ,
            np.arange(len(power)) * FINE_BIN_WIDTH_HZ,
        )
        far_normal = (
            np.interp(fine_hz, coarse_hz, convert_to_power(baseline.power_db[1]))
            * FINE_BIN_WIDTH_HZ
            / BIN_WIDTH_HZ
        )
        changes = np.stack([power - convert_to_power(point.spectrum_db[MEAN]), far_power - far_normal])
        findings = sorted(
            (_flag_ambient(finding, changes) for finding in findings), key=lambda finding: finding.ambient
        )
    level_change_db = convert_to_db(sum_bands(power, OCTAVE_EDGES_HZ).sum() / point.octave_power.sum())
    return Diagnosis(tuple(findings[:MAX_FINDINGS]), round(float(level_change_db), 1))


def _select_bins(band_hz: tuple[float, float]) -> slice:
    return slice(*(math.ceil(edge_hz / FINE_BIN_WIDTH_HZ) for edge_hz in band_hz))


def _flag_ambient(finding: Finding, power_changes: np.ndarray) -> Finding:
    """power_changes: (2, bins), the fine spectra of the close and far microphones minus their normal ones."""
    if finding.kind == "pitch" or abs(finding.change_db) < _MIN_NOISE_CHANGE_DB:
        return finding
    close_change, far_change = power_changes[:, _select_bins(finding.band_hz)].sum(axis=1).tolist()
    is_ambient = far_change * close_change > _MIN_AMBIENT_RATIO * close_change**2
    return finding.model_copy(update={"ambient": is_ambient})


def _interpolate_peak(level_db: np.ndarray, index: int) -> float:
    """Return the fractional bin of a local maximum, by parabolic interpolation."""
    left, center, right = level_db[index - 1 : index + 2]
    return float(index + 0.5 * (left - right) / min(left - 2 * center + right, -1e-6))


def _find_peaks(level_db: np.ndarray, min_prominence_db: float, first_bin: float) -> np.ndarray:
    """Return bool (..., bins): True at the prominent local maxima."""
    is_peak = compute_prominence(level_db) > min_prominence_db
    is_peak &= (level_db > np.roll(level_db, 1, axis=-1)) & (level_db >= np.roll(level_db, -1, axis=-1))
    is_peak[..., : round(first_bin)] = is_peak[..., -PEAK_HALF_WIDTH_BINS:] = False
    return is_peak


def _expand_span(is_included: np.ndarray, index: int) -> slice:
    """Return the run of True values in `is_included` that contains `index`."""
    start, stop = index, index + 1
    while start > 0 and is_included[start - 1]:
        start -= 1
    while stop < len(is_included) and is_included[stop]:
        stop += 1
    return slice(start, stop)


def _measure_intervals_s(is_impact: np.ndarray) -> np.ndarray:
    """Return the intervals between the onsets in a mask of peak frames."""
    times_s = np.flatnonzero(is_impact) * _PEAK_FRAME_S
    return np.diff(times_s[np.diff(times_s, prepend=-1) > _RINGING_S])


def _estimate_rate_hz(intervals_s: np.ndarray) -> float | None:
    """Return None unless two thirds of the intervals agree. The others follow a missed or extra impact."""
    if len(intervals_s) < 3:
        return None
    is_regular = np.abs(intervals_s / np.median(intervals_s) - 1) < _MAX_INTERVAL_JITTER
    return (
        float(1 / intervals_s[is_regular].mean())
        if is_regular.sum() >= max(3, len(is_regular) * 2 / 3)
        else None
    )


def _get_envelope_band_hz(span: slice) -> tuple[float, float]:
    return ENVELOPE_BANDS_HZ[span.start][0], ENVELOPE_BANDS_HZ[span.stop - 1][1]


def _has_frequency_overlap(first: Finding, second: Finding) -> bool:
    return first.band_hz[0] < second.band_hz[1] and second.band_hz[0] < first.band_hz[1]


class _Comparison:
    def __init__(self, audio: np.ndarray, power: np.ndarray, point: OperatingPoint) -> None:
        self._point, self._power, self._level_db = point, power, convert_to_db(power)
        self._normal_db = point.spectrum_db.astype(np.float32)
        self._normal_power = convert_to_power(self._normal_db[MEAN])
        self._envelopes = compute_envelopes(audio)
        self._envelope_db, self._peak_db = map(convert_to_db, measure_envelopes(self._envelopes))
        self._band_change_db = self._compute_band_change_db(power, self._normal_power)
        # A gain that is common to most bands changes every tone too, and is reported once, as noise.
        gain_db = float(np.median(self._band_change_db))
        self._rise_db, self._fall_db = max(gain_db, 0), min(gain_db, 0)

    def list_findings(self) -> list[Finding]:
        """Return the most specific findings first, without those that an earlier one explains."""
        noise = list(self._find_noise_changes())
        if pitch := self._find_pitch_shift():
            return [pitch, *noise]  # All tones and repetition rates move with the speed.
        tones = [tone for tone in self._find_rising_tones() if tone.change_db > _MARGIN_DB]
        rhythm = self._find_transients() or self._find_rhythm(tones[:_MAX_TONES])
        if rhythm:
            tones = [tone for tone in tones if not self._is_part_of_rhythm(tone, rhythm)]
            noise = [band for band in noise if band.change_db < 0 or not _has_frequency_overlap(band, rhythm)]
        noise = [band for band in noise if band.change_db < 0 or not self._is_dominant(tones, band.band_hz)]
        leading = [rhythm, *tones[:_MAX_TONES]]
        if rhythm and rhythm.kind == "modulation" and rhythm.change_db < _MARGIN_DB:
            leading = [*tones[:_MAX_TONES], rhythm]  # It may only be the beat of those tones.
        findings = [*leading, *noise, self._find_lost_impacts(), self._find_falling_tone()]
        return [finding for finding in findings if finding]

    @staticmethod
    def _compute_band_change_db(power: np.ndarray, normal_power: np.ndarray) -> np.ndarray:
        edges_hz = THIRD_OCTAVE_EDGES_HZ
        return convert_to_db(sum_bands(power, edges_hz)) - convert_to_db(sum_bands(normal_power, edges_hz))

    def _sum_power(self, band_hz: tuple[float, float]) -> tuple[float, float]:
        """Return the measured and the normal power in `band_hz`."""
        bins = _select_bins(band_hz)
        return float(self._power[bins].sum()), float(self._normal_power[bins].sum())

    def _build_finding(
        self, kind: str, direction: str, band_hz: tuple[float, float], **fields: float | None
    ) -> Finding:
        power_db, normal_db = convert_to_db(np.array(self._sum_power(band_hz)))
        values = {"change_db": power_db - normal_db} | fields
        rounded = {name: value and round(float(value), 1) for name, value in values.items()}
        band_hz = round(band_hz[0]), round(band_hz[1])
        return Finding.model_validate({"kind": kind, "direction": direction, "band_hz": band_hz, **rounded})

    def _build_tone(self, direction: str, level_db: np.ndarray, index: int) -> Finding:
        half_width_bins = PEAK_HALF_WIDTH_BINS + 0.5
        if direction != "new":  # The band must also contain the normal tone, wherever it has drifted.
            half_width_bins = max(half_width_bins, FREQUENCY_TOLERANCE * index)
        band_hz = (index - half_width_bins) * FINE_BIN_WIDTH_HZ, (index + half_width_bins) * FINE_BIN_WIDTH_HZ
        frequency_hz = _interpolate_peak(level_db, index) * FINE_BIN_WIDTH_HZ
        return self._build_finding("tone", direction, band_hz, frequency_hz=frequency_hz)

    def _find_rising_tones(self) -> Iterator[Finding]:
        """Yield the tones by descending excess over the normal range."""
        excess_db = self._level_db - widen_peaks(self._normal_db[MAXIMUM]) - self._rise_db
        is_peak = _find_peaks(self._level_db, _TONE_PROMINENCE_DB, _MIN_TONE_HZ / FINE_BIN_WIDTH_HZ)
        normal_prominence_db = widen_peaks(compute_prominence(self._normal_db[MEAN]))
        is_candidate = is_peak & (excess_db > _MARGIN_DB) & (self._level_db >= widen_peaks(self._level_db))
        for index in sorted(np.flatnonzero(is_candidate).tolist(), key=lambda index: -excess_db[index]):
            is_new = normal_prominence_db[index] < _TONE_PROMINENCE_DB
            yield self._build_tone("new" if is_new else "up", self._level_db, index)

    def _find_falling_tone(self) -> Finding | None:
        normal_db = self._normal_db[MEAN]
        is_peak = _find_peaks(normal_db, _TONE_PROMINENCE_DB, _MIN_TONE_HZ / FINE_BIN_WIDTH_HZ)
        deficit_db = (self._normal_db[MINIMUM] + self._fall_db - widen_peaks(self._level_db)) * is_peak
        if deficit_db[index := int(deficit_db.argmax())] < _MARGIN_DB:
            return None
        is_gone = widen_peaks(compute_prominence(self._level_db))[index] < _TONE_PROMINENCE_DB
        tone = self._build_tone("gone" if is_gone else "down", normal_db, index)
        return tone if tone.change_db < -_MARGIN_DB else None

    def _find_pitch_shift(self) -> Finding | None:
        """Detect that the normal tones have all moved by one ratio, as they do when the speed changes."""
        first_bin = _MIN_TONE_HZ / FINE_BIN_WIDTH_HZ
        normal_db = self._normal_db[MEAN]
        indices = np.flatnonzero(_find_peaks(normal_db, _TONE_PROMINENCE_DB, first_bin))
        prominence_db, normal_prominence_db = map(compute_prominence, (self._level_db, normal_db))
        # The tones of neighbouring machines stay where they are.
        has_moved = widen_peaks(prominence_db)[indices] < normal_prominence_db[indices] / 2
        weights_db = normal_prominence_db[indices[has_moved]]
        if len(weights_db) < 2 or weights_db.sum() < normal_prominence_db[indices].sum() / 4:
            return None
        normal_bins = np.array([_interpolate_peak(normal_db, index) for index in indices[has_moved].tolist()])
        ratios = np.geomspace(1 / _MAX_PITCH_RATIO, _MAX_PITCH_RATIO, 901)
        shifted_db = np.interp(ratios[:, None] * normal_bins, np.arange(len(normal_db)), prominence_db)
        matches = np.clip(shifted_db / weights_db, 0, 1).mean(axis=1)
        if matches.max() < _MIN_PITCH_MATCH:
            return None
        best = _expand_span(matches > 0.95 * matches.max(), int(matches.argmax()))
        ratio = ratios[best].mean()
        normal_hz = normal_bins * FINE_BIN_WIDTH_HZ
        margin_hz = (PEAK_HALF_WIDTH_BINS + 0.5) * FINE_BIN_WIDTH_HZ
        band_hz = normal_hz[0] * min(ratio, 1) - margin_hz, normal_hz[-1] * max(ratio, 1) + margin_hz
        return self._build_finding(
            "pitch",
            "up" if ratio > 1 else "down",
            (max(band_hz[0], 0), min(band_hz[1], OCTAVE_EDGES_HZ[-1])),
            frequency_hz=normal_hz[weights_db.argmax()] * ratio,
            change_percent=100 * (ratio - 1),
        )

    def _is_dominant(self, tones: list[Finding], band_hz: tuple[float, float]) -> bool:
        """Return True if `tones` account for most of the power that was added in `band_hz`."""
        added_power = [
            np.subtract(*self._sum_power(tone.band_hz))
            for tone in tones
            if band_hz[0] <= (tone.frequency_hz or 0) < band_hz[1]
        ]
        return bool(added_power) and sum(added_power) > 0.7 * np.subtract(*self._sum_power(band_hz))

    def _is_part_of_rhythm(self, tone: Finding, rhythm: Finding) -> bool:
        """Return True for a line of the periodic impacts' spectrum, or a resonance that transients excite."""
        if rhythm.kind == "transients":
            return True
        if not rhythm.frequency_hz or not tone.frequency_hz or rhythm.kind != "impacts":
            return False
        order = tone.frequency_hz / rhythm.frequency_hz
        tolerance = max(FINE_BIN_WIDTH_HZ, order * ENVELOPE_BIN_WIDTH_HZ / 4) / rhythm.frequency_hz
        return abs(order - round(order)) < tolerance

    def _find_rhythm(self, tones: list[Finding]) -> Finding | None:
        """Find a line of the envelope spectra above the normal range."""
        level_db, normal_db = self._envelope_db, self._point.envelope_db.astype(np.float32)
        # The envelope is a power, so its spectrum changes by twice the level's dB.
        excess_db = level_db - widen_peaks(normal_db[MAXIMUM]) - 2 * self._rise_db
        is_peak = _find_peaks(level_db, _ENVELOPE_PROMINENCE_DB, _MIN_ENVELOPE_HZ / ENVELOPE_BIN_WIDTH_HZ)
        is_line = is_peak & (excess_db > 2 * _MARGIN_DB)
        # A new tone beats with the normal ones, which is no modulation of the machine's sound.
        is_line[[self._is_dominant(tones, band_hz) for band_hz in ENVELOPE_BANDS_HZ]] = False
        if not is_line.any():
            return None
        band, index = divmod(int(np.where(is_line, excess_db, -np.inf).argmax()), level_db.shape[1])
        # The strongest line can be a harmonic of the repetition rate.
        for lower in np.flatnonzero(is_peak[band, :index] & (excess_db[band, :index] > 0)).tolist():
            order = index / _interpolate_peak(level_db[band], lower)
            is_divisor = abs(order - round(order)) < max(FREQUENCY_TOLERANCE * order, 1 / lower)
            if is_divisor and level_db[band, lower] > level_db[band, index] - 2 * _MARGIN_DB:
                index = lower
                break
        line_db = np.where(widen_peaks(is_line)[:, index], widen_peaks(level_db)[:, index], -np.inf)
        line_db[band] = level_db[band, index]
        band = int(line_db.argmax())
        span = _expand_span(line_db > line_db[band] - 2 * _MARGIN_DB, band)
        index += int(level_db[band, index - 1 : index + 2].argmax()) - 1
        rate_bins = np.clip(
            _interpolate_peak(level_db[band], min(index, level_db.shape[1] - 2)), index - 1, index + 1
        )
        harmonic_db = widen_peaks(level_db[band])[round(2 * rate_bins) :][:1]
        is_impulsive = (harmonic_db - level_db[band, index] > _IMPACT_HARMONIC_DB).all()
        is_new = widen_peaks(compute_prominence(normal_db[MEAN, band]))[index] < _ENVELOPE_PROMINENCE_DB
        return self._build_finding(
            "impacts" if is_impulsive else "modulation",
            "new" if is_new else "up",
            _get_envelope_band_hz(span),
            frequency_hz=rate_bins * ENVELOPE_BIN_WIDTH_HZ,
        )

    def _find_transients(self) -> Finding | None:
        """Find impacts that are too infrequent for the envelope spectrum."""
        (peak_db, median_db), normal_db = self._peak_db, self._point.peak_db.astype(np.float32)
        median_rise_db = np.maximum(median_db - normal_db[MEAN, 1], 0)
        excess_db = peak_db - normal_db[MAXIMUM, 0] - median_rise_db
        if not (is_raised := excess_db > _MARGIN_DB).any():
            return None
        band = int(np.where(is_raised, peak_db, -np.inf).argmax())
        frames_db = convert_to_db(smooth_envelopes(self._envelopes)[band])
        # The threshold must be below the weakest new impact, and above the machine's normal ones.
        depths_db = np.linspace(_MARGIN_DB, min(excess_db[band], 10), 4)
        masks = [frames_db > peak_db[band] - depth_db for depth_db in depths_db]
        intervals_s = list(map(_measure_intervals_s, masks))
        rate_hz = next(filter(None, map(_estimate_rate_hz, reversed(intervals_s))), None)
        is_frequent = len(intervals_s[-1]) > 2 * _MIN_ENVELOPE_HZ * _PEAK_FRAME_S * len(frames_db)
        # Without a regular rate, a peak needs twice the margin.
        if (
            is_frequent
            or masks[-1].mean() > _MAX_TRANSIENT_DUTY
            or (not rate_hz and excess_db[band] < 2 * _MARGIN_DB)
        ):
            return None
        span = _expand_span(is_raised & (peak_db > peak_db[band] - _MARGIN_DB), band)
        return self._build_finding(
            "transients",
            "up" if normal_db[MINIMUM, 0, band] - normal_db[MEAN, 1, band] > 12 else "new",
            _get_envelope_band_hz(span),
            frequency_hz=rate_hz,
            change_db=peak_db[band] - normal_db[MEAN, 0, band],
        )

    def _find_lost_impacts(self) -> Finding | None:
        """Find a band whose normal peaks are missing, as when a valve no longer strikes its seat."""
        (peak_db, median_db), normal_db = self._peak_db, self._point.peak_db.astype(np.float32)
        deficit_db = normal_db[MINIMUM, 0] + np.minimum(median_db - normal_db[MEAN, 1], 0) - peak_db
        if deficit_db[band := int(deficit_db.argmax())] < 2 * _MARGIN_DB:
            return None
        band_hz = _get_envelope_band_hz(_expand_span(deficit_db > deficit_db[band] - _MARGIN_DB, band))
        return self._build_finding(
            "transients", "down", band_hz, change_db=peak_db[band] - normal_db[MEAN, 0, band]
        )

    def _find_noise_changes(self) -> Iterator[Finding]:
        """Yield the largest rise and the largest fall of the spectrum without its tones, larger first."""
        floors = (
            convert_to_power(level_db - np.maximum(compute_prominence(level_db) - _MARGIN_DB, 0))
            for level_db in (self._level_db, self._normal_db[MEAN])
        )
        changes_db = np.stack([self._band_change_db, self._compute_band_change_db(*floors)])
        limit_db = np.maximum(_MIN_NOISE_CHANGE_DB, _NOISE_STD_COUNT * self._point.band_std_db)
        directions = {"up": changes_db.min(axis=0), "down": -changes_db.max(axis=0)}
        for direction, change_db in sorted(directions.items(), key=lambda item: -(item[1] - limit_db).max()):
            if change_db[band := int((change_db - limit_db).argmax())] > limit_db[band]:
                span = _expand_span(change_db > change_db[band] / 2, band)
                band_hz = THIRD_OCTAVE_EDGES_HZ[span.start], THIRD_OCTAVE_EDGES_HZ[span.stop]
                yield self._build_finding("noise", direction, band_hz)
