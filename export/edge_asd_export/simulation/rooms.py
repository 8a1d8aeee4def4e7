"""Impulse responses of random shoebox rooms: the noise-aware paper's small rooms, and factory halls."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import pyroomacoustics
from scipy import fft

from edge_asd.audio import RATE_HZ
from edge_asd.utils.parallel import parallel_map

ROOM_RESPONSE_SAMPLES, HALL_RESPONSE_SAMPLES = 4096, 16384
# Source 0 is the machine at the close microphone, and source 1 is a secondary source on the same machine.
MACHINE_SOURCE_COUNT = 2
NOISE_SOURCE_COUNT = 4
# Higher-order reflections mostly arrive after ROOM_RESPONSE_SAMPLES, and their number grows cubically.
_MAX_REFLECTION_ORDER = 30
# A hall's equipment scatters the later reflections, so they are modelled as a diffuse field.
_HALL_REFLECTION_ORDER = 2
_CLOSE_DISTANCE_M = 0.05
_SOUND_SPEED_M_S = 343.0


@dataclass(frozen=True)
class RoomAcoustics:
    """size_m: (length, width, height). absorption: the walls' energy absorption coefficient."""

    size_m: np.ndarray
    rt60_s: float
    absorption: float
    reflection_order: int
    is_hall: bool


def simulate_room_responses(room_count: int, seed: int, hall_fraction: float = 0.0) -> np.ndarray:
    """Return float32 (rooms, microphones, sources, samples), of which `hall_fraction` are halls.

    Microphone 0 is the close one. The machine sources precede the noise sources.
    """
    simulate = partial(_simulate_room, seed=seed, hall_fraction=hall_fraction)
    sample_count = HALL_RESPONSE_SAMPLES if hall_fraction else ROOM_RESPONSE_SAMPLES
    shape = (room_count, 2, MACHINE_SOURCE_COUNT + NOISE_SOURCE_COUNT, sample_count)
    responses = np.zeros(shape, np.float32)
    for index, response in enumerate(parallel_map(simulate, range(room_count))):
        responses[index, ..., : response.shape[-1]] = response
    return responses


def _simulate_room(room_index: int, seed: int, hall_fraction: float) -> np.ndarray:
    rng = np.random.default_rng([10, seed, room_index])
    is_hall = int((room_index + 1) * hall_fraction) > int(room_index * hall_fraction)
    return compute_responses(sample_acoustics(rng, is_hall), rng)


def sample_acoustics(rng: np.random.Generator, is_hall: bool) -> RoomAcoustics:
    while True:
        if is_hall:
            size_m, rt60_s = np.array([*rng.uniform(8, 50, 2), rng.uniform(3, 12)]), rng.uniform(0.5, 2.5)
        else:
            size_m, rt60_s = np.array([*rng.uniform(3, 8, 2), rng.uniform(1.5, 3)]), rng.uniform(0.1, 0.4)
        try:
            absorption, order = pyroomacoustics.inverse_sabine(rt60_s, size_m)
        except ValueError:  # This RT60 would need an absorption above 1 in a room of this size.
            continue
        order = min(order, _HALL_REFLECTION_ORDER if is_hall else _MAX_REFLECTION_ORDER)
        return RoomAcoustics(size_m, rt60_s, absorption, order, is_hall)


def compute_responses(acoustics: RoomAcoustics, rng: np.random.Generator) -> np.ndarray:
    """Return (microphones, sources, samples) for random source and microphone positions."""
    # The thread count affects rounding. Rooms are simulated in parallel processes instead.
    pyroomacoustics.constants.set("num_threads", 1)
    sources, microphones = _sample_positions(acoustics, rng)
    room = pyroomacoustics.ShoeBox(
        acoustics.size_m,
        RATE_HZ,
        materials=pyroomacoustics.Material(acoustics.absorption),
        max_order=acoustics.reflection_order,
    )
    for position in sources:
        room.add_source(position)
    room.add_microphone_array(microphones.T)
    room.compute_rir()
    length = HALL_RESPONSE_SAMPLES if acoustics.is_hall else ROOM_RESPONSE_SAMPLES
    responses = np.array(
        [[np.pad(rir[:length], (0, max(0, length - len(rir)))) for rir in rirs] for rirs in room.rir]
    )
    if acoustics.is_hall:
        gain_at_1_m = np.linalg.norm(responses[0, 0]) * _CLOSE_DISTANCE_M  # The direct path dominates.
        responses += gain_at_1_m * _generate_diffuse_tails(acoustics, sources, microphones, rng)
    return responses.astype(np.float32)


def _sample_positions(acoustics: RoomAcoustics, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
    """Return the positions in metres of the sources (sources, 3) and the microphones (2, 3)."""
    size_m = acoustics.size_m
    machine = np.array([*rng.uniform(0.5, size_m[:2] - 0.5), 1.0])

    def sample_position(min_distance_m: float, max_distance_m: float) -> np.ndarray:
        """Return a point at this horizontal distance from the machine, and 0.1 m or more from the walls."""
        while True:
            angle = rng.uniform(0, 2 * np.pi)
            direction = np.array([np.cos(angle), np.sin(angle), 0])
            position = machine + rng.uniform(min_distance_m, max_distance_m) * direction
            if np.all((position > 0.1) & (position < size_m - 0.1)):
                return position

    close, far = sample_position(_CLOSE_DISTANCE_M, _CLOSE_DISTANCE_M), sample_position(0.1, 1.0)
    while np.linalg.norm((secondary := sample_position(0.1, 0.4)) - far) < np.linalg.norm(secondary - close):
        far = sample_position(0.1, 1.0)
    if acoustics.is_hall:  # Other machines, from the adjacent one to the far end of the hall.
        noises = [sample_position(2.0, size_m.max() / 2) for _ in range(NOISE_SOURCE_COUNT)]
    else:
        noises = [np.array([x, y, 1.0]) for x in (0.2, size_m[0] - 0.2) for y in (0.2, size_m[1] - 0.2)]
    return np.stack([machine, secondary, *noises]), np.stack([close, far])


def _generate_diffuse_tails(
    acoustics: RoomAcoustics, sources: np.ndarray, microphones: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Return the late reverberation (2, sources, HALL_RESPONSE_SAMPLES), relative to direct sound at 1 m."""
    size_m, time_s = acoustics.size_m, np.arange(HALL_RESPONSE_SAMPLES) / RATE_HZ
    # The coherence of a diffuse field at two points is sin(kd) / kd.
    spacing_s = np.linalg.norm(microphones[0] - microphones[1]) / _SOUND_SPEED_M_S
    coherence = np.sinc(2 * spacing_s * fft.rfftfreq(HALL_RESPONSE_SAMPLES, 1 / RATE_HZ))
    close, independent = fft.rfft(rng.standard_normal((2, len(sources), HALL_RESPONSE_SAMPLES)))
    noise = fft.irfft(np.stack([close, coherence * close + np.sqrt(1 - coherence**2) * independent]))
    # Sabine: reflections deliver an energy of 4 pi c / V per second, which decays by 60 dB in RT60.
    power = 4 * np.pi * _SOUND_SPEED_M_S / size_m.prod() / RATE_HZ * 10 ** (-6 * time_s / acoustics.rt60_s)
    # The tail fades in after the direct sound, over the duration of the specular reflections.
    mean_free_path_m = 2 / (1 / size_m).sum()
    path_excess_m = _SOUND_SPEED_M_S * time_s - np.linalg.norm(sources - microphones[0], axis=1)[:, None]
    fade_in = (path_excess_m / (mean_free_path_m * acoustics.reflection_order)).clip(0, 1)
    return noise * np.sqrt(power * fade_in)
