"""Detection of copies, overlapping cuts and loops in the calibration audio."""

import io
import tracemalloc

import numpy as np
import pytest
import soundfile
import soxr

from edge_asd.audio import RATE_HZ
from edge_asd.audio.synthetic import MACHINE_RMS, Machine, generate_factory_noise
from edge_asd.scoring.fitting.duplicates import DuplicateDetector, find_runs, split_chunks
from edge_asd.scoring.references import Reference

AUDIO = Machine(3).generate_audio(40)


def detect_duplicates(*recordings):
    """Return the mask of duplicate seconds of each recording."""
    detector, masks = DuplicateDetector(), []
    for audio in recordings:
        blocks = np.array_split(audio.astype(np.float32)[:, None], 7)
        detector.start_reference(Reference("", lambda blocks=blocks: blocks))
        masks.append(np.concatenate([detector.push_block(chunk) for chunk in split_chunks(blocks)]))
    return masks


def transcode_audio(audio, file_format, subtype, rate_hz):
    file = io.BytesIO()
    soundfile.write(file, soxr.resample(audio, RATE_HZ, rate_hz), rate_hz, subtype, format=file_format)
    file.seek(0)
    return soxr.resample(soundfile.read(file)[0], rate_hz, RATE_HZ)


@pytest.mark.parametrize(
    "encoding",
    [
        ("FLAC", "PCM_24", 44100),
        ("WAV", "PCM_16", 8000),
        ("MP3", "MPEG_LAYER_III", 16000),
        ("OGG", "VORBIS", 16000),
        ("OGG", "OPUS", 16000),
    ],
)
def test_copy_is_detected_at_any_offset_gain_and_encoding(encoding):
    original_mask, copy_mask = detect_duplicates(
        AUDIO, transcode_audio(-0.3 * AUDIO[112_345:400_000], *encoding)
    )
    assert not original_mask.any() and copy_mask.mean() > 0.9


def test_only_the_overlap_of_two_cuts_is_a_duplicate():
    _, mask = detect_duplicates(AUDIO[: 25 * RATE_HZ], AUDIO[15 * RATE_HZ - 77 :])
    assert find_runs(mask) == [[0, 10]]


def test_concatenation_of_earlier_clips_is_a_duplicate():
    clips = np.split(AUDIO, 4)
    *clip_masks, mask = detect_duplicates(*clips, np.concatenate([clips[index] for index in (2, 0, 3, 1)]))
    assert not np.any(clip_masks) and mask.all()


@pytest.mark.parametrize("loop_s", [0.0853, 1.1, 7.77, 20.37])
def test_loop_counts_once(loop_s):
    (mask,) = detect_duplicates(np.resize(AUDIO[: round(loop_s * RATE_HZ)], 48 * RATE_HZ))
    assert loop_s - 1 <= np.count_nonzero(~mask) <= loop_s + 2


def test_loop_is_detected_after_lossy_encoding():
    (mask,) = detect_duplicates(
        transcode_audio(np.resize(AUDIO[:52_801], 24 * RATE_HZ), "OGG", "VORBIS", 16000)
    )
    assert 3 <= np.count_nonzero(~mask) <= 6


@pytest.mark.parametrize(
    ("period_s", "decay_s"), [(0.02, np.inf), (0.25, np.inf), (0.125, 0.02), (1, 0.02), (3, 0.1)]
)
def test_exactly_periodic_machine_is_not_a_duplicate(period_s, decay_s):
    rng, time_s = np.random.default_rng(0), np.arange(round(period_s * RATE_HZ)) / RATE_HZ
    cycle = rng.standard_normal(len(time_s)) * np.exp(-time_s / decay_s)
    (mask,) = detect_duplicates(np.resize(cycle, 32 * RATE_HZ) + rng.normal(0, 0.01, 32 * RATE_HZ))
    assert not mask.any()


def test_recordings_that_share_a_louder_background_are_not_duplicates():
    background = 2 * MACHINE_RMS * generate_factory_noise(20)
    assert not np.any(detect_duplicates(*(audio + background for audio in np.split(AUDIO, 2))))


def test_digital_silence_is_not_counted():
    (mask,) = detect_duplicates(np.concatenate([AUDIO[: 5 * RATE_HZ], np.zeros(30 * RATE_HZ)]))
    assert find_runs(mask) == [[5, 35]]


def test_memory_does_not_grow_with_the_duration():
    rng, detector = np.random.default_rng(0), DuplicateDetector()
    detector.start_reference(Reference("", list))
    tracemalloc.start()
    sizes_bytes = []
    for _ in range(20):
        assert not detector.push_block(rng.standard_normal((16 * RATE_HZ, 1), np.float32)).any()
        sizes_bytes.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert sizes_bytes[-1] - sizes_bytes[4] < 20_000
