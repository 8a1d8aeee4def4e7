"""Recording, pruning and error handling of evidence clips."""

import os
import time

import numpy as np
import pytest
import soundfile

from edge_asd.audio import RATE_HZ
from edge_asd.config.schema import StorageConfig
from edge_asd.errors import InputError
from edge_asd.store import evidence
from edge_asd.store.evidence import EvidenceRecorder, find_clip, find_parts
from tests.fixtures.broker import wait_until
from tests.fixtures.disk import TmpfsDisk
from tests.fixtures.payloads import START_TIME

AUDIO = np.random.default_rng(0).uniform(-0.5, 0.5, (20 * RATE_HZ, 2)).astype(np.float32)


def make_recorder(directory, **storage):
    return EvidenceRecorder(directory, StorageConfig(evidence_before_s=10, evidence_after_s=3, **storage))


def push_audio(recorder, start_s, end_s, block_samples=RATE_HZ):
    for start in range(start_s * RATE_HZ, end_s * RATE_HZ, block_samples):
        end = min(start + block_samples, end_s * RATE_HZ)
        recorder.push_block("pump", AUDIO[start:end], START_TIME + end / RATE_HZ)
        recorder.write_if_due()


def record_clip(directory, event_id, **storage):
    recorder = make_recorder(directory, **storage)
    push_audio(recorder, 0, 10)
    recorder.start_clip("pump", event_id)
    recorder.close(60)
    return find_clip(directory, event_id)


@pytest.mark.parametrize("block_samples", [RATE_HZ, 7001])
def test_clip_contains_pre_roll_and_post_roll(tmp_path, block_samples):
    recorder, event_id = make_recorder(tmp_path), "../an id"
    push_audio(recorder, 0, 14, block_samples)
    recorder.start_clip("pump", event_id)
    # The pre-roll is written immediately, so that it survives a power failure.
    assert wait_until(lambda: recorder.write_if_due() or find_clip(tmp_path, event_id)).duration_s == 10
    push_audio(recorder, 14, 20, block_samples)
    recorder.close(60)
    clip = find_clip(tmp_path, event_id)
    assert (clip.start, clip.duration_s, clip.path.parent) == (START_TIME + 4, 13, tmp_path / "evidence")
    np.testing.assert_allclose(soundfile.read(clip.path)[0], AUDIO[4 * RATE_HZ : 17 * RATE_HZ], atol=2e-7)
    assert not (clip.path.stat().st_mode | clip.path.parent.stat().st_mode) & 0o077


def test_clip_never_spans_a_gap(tmp_path):
    recorder = make_recorder(tmp_path)
    push_audio(recorder, 0, 5)
    recorder.mark_gap("pump")
    push_audio(recorder, 8, 10)
    recorder.start_clip("pump", "a")
    push_audio(recorder, 10, 11)
    recorder.mark_gap("pump")
    push_audio(recorder, 15, 20)
    recorder.close(60)
    assert find_clip(tmp_path, "a")[1:] == (START_TIME + 8, 3)


def test_out_of_range_samples_are_clipped(tmp_path):
    recorder = make_recorder(tmp_path)
    recorder.push_block("pump", np.array([[2], [np.nan], [-np.inf]] * 100, np.float32), START_TIME)
    recorder.start_clip("pump", "a")
    recorder.close(60)
    np.testing.assert_allclose(soundfile.read(find_clip(tmp_path, "a").path)[0][:3], [1, 0, -1], atol=1e-6)


def test_nothing_is_written_when_evidence_is_disabled(tmp_path):
    assert record_clip(tmp_path, "a", evidence=False) is None
    assert not any(tmp_path.iterdir())


def test_oldest_clips_are_pruned_by_size_and_age(tmp_path):
    for event_id, days in zip("abc", (3, 2, 1), strict=True):
        os.utime(record_clip(tmp_path, event_id, evidence_max_mb=2.5).path, (0, time.time() - days * 86400))
    assert [bool(find_clip(tmp_path, event_id)) for event_id in "abc"] == [False, True, True]
    assert record_clip(tmp_path, "d", evidence_max_days=1.5)
    assert [bool(find_clip(tmp_path, event_id)) for event_id in "bc"] == [False, True]


def test_forward_clock_step_does_not_expire_new_clips(tmp_path, monkeypatch):
    recorder = make_recorder(tmp_path)
    push_audio(recorder, 0, 2)
    recorder.start_clip("pump", "a")
    wait_until(lambda: recorder.write_if_due() or find_clip(tmp_path, "a"))
    recorder._write_future.result()
    stepped_time = time.time() + 365 * 86400
    monkeypatch.setattr(time, "time", lambda: stepped_time)
    push_audio(recorder, 2, 6)
    recorder.start_clip("pump", "b")
    recorder.close(60)
    make_recorder(tmp_path).close(60)
    assert find_clip(tmp_path, "a") and find_clip(tmp_path, "b")


@pytest.mark.parametrize("failure_mode", ["full", "read-only"])
def test_disk_failure_is_reported_and_the_write_is_retried(tmp_path, monkeypatch, failure_mode):
    monkeypatch.setattr(evidence, "MAINTENANCE_INTERVAL_S", 0.1)
    with TmpfsDisk(tmp_path / "disk") as disk:
        recorder = make_recorder(disk.path)
        with disk.inject_failure(failure_mode):
            push_audio(recorder, 0, 2)
            recorder.start_clip("pump", "a")
            assert wait_until(lambda: recorder.write_if_due() or recorder.problem).startswith(
                "evidence cannot"
            )
        wait_until(lambda: recorder.write_if_due() or not recorder.problem)
        assert find_clip(disk.path, "a").duration_s == 2
        recorder.close(60)


def test_corrupt_clip_error_names_the_file(tmp_path):
    record_clip(tmp_path, "a").path.write_bytes(b"fLaC")
    with pytest.raises(InputError, match=r"a\.flac"):
        find_clip(tmp_path, "a")


def record_event(recorder, event_id, duration_s):
    """Push 10 s, and `duration_s` more during the event. Every sample of second n is n / 4096."""
    for second in range(10 + duration_s):
        recorder.set_open_event("pump", event_id if second >= 10 else None)
        recorder.push_block("pump", np.full((RATE_HZ, 1), second / 4096, np.float32), START_TIME + second + 1)
        recorder.write_if_due()
    recorder.set_open_event("pump", None)
    push_audio(recorder, 0, 5)
    recorder.close(60)


def test_parts_cover_the_event_from_its_pre_roll(tmp_path):
    record_event(make_recorder(tmp_path), "a@1*", 65)
    parts = find_parts(tmp_path, "a@1*")
    assert [(part.start - START_TIME, part.duration_s) for part in parts] == [(0, 30), (30, 30), (60, 15)]
    audio = np.concatenate([soundfile.read(part.path)[0] for part in parts])
    np.testing.assert_allclose(audio[::RATE_HZ] * 4096, np.arange(75), atol=0.01)
    assert not find_parts(tmp_path, "a")


@pytest.mark.parametrize(("limit_s", "expected_starts_s"), [(90, [0, 30, 60, 120, 240, 480]), (0, [])])
def test_long_event_is_sampled_at_doubling_intervals(tmp_path, limit_s, expected_starts_s):
    record_event(make_recorder(tmp_path, evidence_event_s=limit_s), "a", 700)
    assert [part.start - START_TIME for part in find_parts(tmp_path, "a")] == expected_starts_s


def test_parts_stay_within_the_size_limit_and_never_displace_a_clip(tmp_path):
    os.utime(record_clip(tmp_path, "old").path, (0, time.time() - 86400))
    recorder = make_recorder(tmp_path, evidence_max_mb=5)
    recorder.set_open_event("pump", "long")
    for index in range(9):
        recorder.push_block("pump", AUDIO[: 10 * RATE_HZ], START_TIME + 10 * index)
    recorder.close(60)
    assert find_clip(tmp_path, "old") and len(find_parts(tmp_path, "long")) == 1
    assert record_clip(tmp_path, "new", evidence_max_mb=4)
    assert find_clip(tmp_path, "old") and not find_parts(tmp_path, "long")
