"""Seeded synthetic machine audio, faults and factory noise, for the demo, training and tests."""

import numpy as np
from scipy import fft

from edge_asd.audio import RATE_HZ

FAULTS = ("bearing", "imbalance", "leak", "tone")
MACHINE_RMS = 0.05


def sample_log_uniform(rng: np.random.Generator, low: float, high: float) -> float:
    return float(np.exp(rng.uniform(np.log(low), np.log(high))))


def normalize_rms(audio: np.ndarray) -> np.ndarray:
    """Return `audio` scaled to an RMS of 1, as float32."""
    return (audio / (audio.std() + 1e-12)).astype(np.float32)


def sample_frequency_response_db(
    rng: np.random.Generator, frequencies_hz: np.ndarray, std_db: float, knot_count: int = 10
) -> np.ndarray:
    """Return a random smooth frequency response, evaluated at `frequencies_hz`."""
    log_knots = np.linspace(np.log(100), np.log(8100), knot_count)
    return np.interp(np.log(frequencies_hz + 100), log_knots, rng.normal(0, std_db, knot_count))


def _get_frequencies_hz(sample_count: int) -> np.ndarray:
    return fft.rfftfreq(sample_count, 1 / RATE_HZ)


def _apply_filter(audio: np.ndarray, response: np.ndarray) -> np.ndarray:
    return normalize_rms(fft.irfft(fft.rfft(audio) * response, len(audio)))


def _generate_drift(rng: np.random.Generator, sample_count: int, period_s: float) -> np.ndarray:
    """Return a slowly varying random curve with a standard deviation near 1."""
    positions = np.arange(sample_count) / (period_s * RATE_HZ)
    knots = rng.normal(size=int(positions[-1]) + 2)
    return np.interp(positions, np.arange(len(knots)), knots)


# Each generator returns float32 (sample_count,) at unit RMS. `source_rng` draws the fixed properties of the
# source, and `recording_rng` the variation between its recordings.


def generate_broadband(
    source_rng: np.random.Generator, recording_rng: np.random.Generator, sample_count: int
) -> np.ndarray:
    frequencies_hz = _get_frequencies_hz(sample_count)
    response_db = sample_frequency_response_db(source_rng, frequencies_hz, 4, knot_count=16)
    level_db = response_db - source_rng.uniform(0, 6) * np.log2(frequencies_hz + 100)
    return _apply_filter(recording_rng.standard_normal(sample_count, np.float32), 10 ** (level_db / 20))


def generate_harmonic(
    source_rng: np.random.Generator, recording_rng: np.random.Generator, sample_count: int
) -> np.ndarray:
    nominal_hz = sample_log_uniform(source_rng, 20, 500)
    orders = np.arange(1, min(int(7000 / nominal_hz), int(source_rng.integers(4, 80))) + 1)
    spectrum = np.zeros(2049, complex)
    spectrum[orders] = orders ** -source_rng.uniform(0.3, 1.5) * np.exp(
        source_rng.normal(0, 0.8, len(orders)) + 2j * np.pi * source_rng.random(len(orders))
    )
    drift = sample_log_uniform(source_rng, 3e-4, 4e-3) * _generate_drift(recording_rng, sample_count, 2)
    phase_cycles = recording_rng.random() + np.cumsum(nominal_hz * (1 + drift)) / RATE_HZ
    return normalize_rms(np.interp(phase_cycles % 1 * 4096, np.arange(4096), fft.irfft(spectrum)))


def generate_impulsive(
    source_rng: np.random.Generator,
    recording_rng: np.random.Generator,
    sample_count: int,
    rate_hz: float | None = None,
) -> np.ndarray:
    rate_hz = rate_hz or sample_log_uniform(source_rng, 0.6, 12)
    impulses = np.zeros(sample_count, np.float32)
    impulse_count = int(sample_count / RATE_HZ * rate_hz) + 1
    periods = np.arange(impulse_count) + recording_rng.random() + recording_rng.normal(0, 0.02, impulse_count)
    indices = (periods * RATE_HZ / rate_hz).astype(int) % sample_count
    impulses[indices] = recording_rng.lognormal(0, 0.1, impulse_count)
    time_s = np.arange(min(sample_count, RATE_HZ // 2)) / RATE_HZ
    decay_s = min(sample_log_uniform(source_rng, 0.003, 0.06), 0.2 / rate_hz)
    resonance = source_rng.normal(0, 0.3, len(time_s))
    for _ in range(4):
        amplitude = source_rng.lognormal(0, 0.6)
        resonance += amplitude * np.sin(2 * np.pi * sample_log_uniform(source_rng, 600, 7000) * time_s)
    return _apply_filter(impulses, fft.rfft(resonance * np.exp(-time_s / decay_s), sample_count))


def generate_modulated(
    source_rng: np.random.Generator, recording_rng: np.random.Generator, sample_count: int
) -> np.ndarray:
    initial_phase, modulation_hz = recording_rng.random(), sample_log_uniform(source_rng, 0.3, 40)
    phase_cycles = initial_phase + modulation_hz * np.arange(sample_count) / RATE_HZ
    envelope = np.exp(source_rng.uniform(0.3, 2) * np.sin(2 * np.pi * phase_cycles))
    return normalize_rms(envelope * generate_broadband(source_rng, recording_rng, sample_count))


SOURCE_GENERATORS = (generate_harmonic, generate_impulsive, generate_broadband, generate_modulated)


class Machine:
    """A synthetic machine, whose recordings vary as those of a healthy machine do."""

    def __init__(self, seed: int = 0) -> None:
        self._seed = seed

    def generate_audio(self, duration_s: float, seed: int = 0) -> np.ndarray:
        """Return float32 (samples,) at MACHINE_RMS. `seed` selects the recording."""
        source_rng = np.random.default_rng([1, self._seed])
        recording_rng = np.random.default_rng([2, self._seed, seed])
        sample_count = round(duration_s * RATE_HZ)
        components = (
            10 ** source_rng.uniform(-0.7, 0) * generate(source_rng, recording_rng, sample_count)
            for generate in SOURCE_GENERATORS
        )
        return MACHINE_RMS * normalize_rms(sum(components, np.zeros(sample_count, np.float32)))


def generate_fault(kind: str, duration_s: float, seed: int = 0) -> np.ndarray:
    """Return the audio that a fault adds, at unit RMS. `kind` is one of FAULTS."""
    recording_rng, source_rng = np.random.default_rng([3, seed]), np.random.default_rng([4, seed])
    sample_count = round(duration_s * RATE_HZ)
    time_s = np.arange(sample_count) / RATE_HZ
    if kind == "bearing":
        return generate_impulsive(source_rng, recording_rng, sample_count, source_rng.uniform(40, 160))
    if kind == "imbalance":
        shaft_angle = 2 * np.pi * source_rng.uniform(12, 30) * time_s
        low_pass = 1 / (1 + (_get_frequencies_hz(sample_count) / 700) ** 2)
        noise = _apply_filter(recording_rng.standard_normal(sample_count), low_pass)
        return normalize_rms((1 + np.sin(shaft_angle)) * noise + np.sin(2 * shaft_angle))
    if kind == "leak":
        center_hz = source_rng.uniform(3500, 6500)
        band_pass = np.exp(-(((_get_frequencies_hz(sample_count) - center_hz) / 1200) ** 2))
        return _apply_filter(recording_rng.standard_normal(sample_count), band_pass)
    if kind == "tone":
        return normalize_rms(np.sin(2 * np.pi * sample_log_uniform(source_rng, 400, 5000) * time_s))
    raise ValueError(f"kind is {kind!r}; expected one of {FAULTS}")


def generate_factory_noise(duration_s: float, seed: int = 0) -> np.ndarray:
    """Return other machines at varying levels, at unit RMS. Every `seed` uses the same sources."""
    source_rng, recording_rng = np.random.default_rng(5), np.random.default_rng([6, seed])
    sample_count = round(duration_s * RATE_HZ)
    components = (
        np.exp(0.4 * _generate_drift(recording_rng, sample_count, 3))
        * generate(source_rng, recording_rng, sample_count)
        for generate in (generate_broadband, generate_harmonic, generate_modulated)
    )
    return normalize_rms(sum(components, np.zeros(sample_count)))


def simulate_two_microphones(machine_audio: np.ndarray, snr_db: float = 10, seed: int = 0) -> np.ndarray:
    """Return float32 (samples, 2): `machine_audio` at a close and a far microphone in a noisy room.

    snr_db: at the close microphone for a machine at MACHINE_RMS, so a fault does not raise the noise level.
    """
    room_rng, sample_count = np.random.default_rng(7), len(machine_audio)

    def apply_room(audio: np.ndarray, delay_samples: int, direct_gain: float, echo_gain: float) -> np.ndarray:
        impulse_response = echo_gain * room_rng.normal(0, 0.06, 2400) * np.exp(-np.arange(2400) / 500)
        impulse_response[:delay_samples] = 0
        impulse_response[delay_samples] = direct_gain
        return fft.irfft(fft.rfft(audio) * fft.rfft(impulse_response, sample_count), sample_count)

    noise = MACHINE_RMS * 10 ** (-snr_db / 20) * generate_factory_noise(sample_count / RATE_HZ, seed)
    close = apply_room(machine_audio, 0, 1, 0.08) + apply_room(noise, 90, 0.7, 0.7)
    far = apply_room(machine_audio, 22, 0.1, 0.08) + apply_room(noise, 75, 0.7, 0.7)
    return np.stack([close, far], axis=1).astype(np.float32)
