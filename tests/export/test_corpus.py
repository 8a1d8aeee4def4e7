import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_asd.audio import RATE_HZ
from edge_asd.errors import EdgeAsdError
from edge_asd_export.corpus import crop_or_tile, load_audio_pool, load_corpus
from edge_asd_export.sources import Source, find_sources
from tests.fixtures.recordings import make_clip, run_edge_asd, write_audio, write_clips

# Path -> (role, machine, target, attribute), or None if the file is ignored.
EXPECTED_SOURCES = {
    "1.wav": ("normal", "", False, None),
    "Pumpe Süd/2024/1.WAV": ("normal", "Pumpe Süd", False, None),
    "noise/1.wav": ("noise", "", False, None),
    "pump/Noise/1.wav": ("noise", "pump", False, None),
    "pump/clean/1.wav": ("clean", "pump", False, None),
    "fan/id_00/abnormal/1.wav": ("fault", "fan/id_00", False, None),
    "anomaly_3.wav": ("fault", "", False, None),
    "fan/train/normal_id_02_00000001.wav": ("normal", "fan", False, "id_02"),
    "raw/fan/train/section_00_target_train_normal_0001_vel_6.wav": (
        *("normal", "raw/fan", True, "section_00_vel_6"),
    ),
    "fan/train/section_00_source_train_normal_0001_noAttribute.wav": ("normal", "fan", False, None),
    "fan/train/section_00_source_train_anomaly_0001.wav": ("fault", "fan", False, None),
    "fan/test/section_00_source_test_normal_0001.wav": ("test", "fan", False, None),
    "fan/target_test/section_00_target_test_anomaly_0001.wav": ("fault", "fan", True, None),
    "fan/supplemental/section_00_noise_0001.wav": ("noise", "fan", False, None),
    "fan/supplemental/section_00_machine_0001.wav": ("clean", "fan", False, None),
    "fan/test/section_00_0001.wav": None,
    "6_dB/fan/id_00/normal/00000001.wav": ("normal", "6_dB/fan/id_00", False, None),
    "ToyTrain/case1/NormalSound_IND/1300010001_ToyTrain_case1_normal_IND_ch1_0001.wav": (
        *("normal", "ToyTrain/case1/ch1", False, None),
    ),
    "ToyCar/case2/AnomalousSound_IND/1101010001_ToyCar_case2_ab01_IND_ch3_0001.wav": (
        *("fault", "ToyCar/case2/ch3", False, None),
    ),
    "1101010001_ToyCar_case2_ab01_IND_ch3_0001.wav": ("fault", "ch3", False, None),
    "ToyCar/EnvironmentalNoise_CNT/1.wav": ("noise", "ToyCar", False, None),
    "ToyCar/AnomalousSound_IND/1.wav": ("fault", "ToyCar", False, None),
    "ToyCar/train_normal/1.wav": ("normal", "ToyCar", False, None),
    "ToyCar/test_normal/1.wav": ("test", "ToyCar", False, None),
    "ToyCar/test_anomaly/1.wav": ("fault", "ToyCar", False, None),
    "pump/Bearing fault/2024/1.wav": ("fault", "pump", False, None),
    "pump/normal/after damaged seal/1.wav": ("fault", "pump", False, None),
    "pump/NG/1.wav": ("fault", "pump", False, None),
    "pump/abnormal_03.wav": ("fault", "pump", False, None),
    "pump/normal/after_fault_repair.wav": ("normal", "pump", False, None),
    "pump/fault-free/1.wav": ("normal", "pump", False, None),
    "pump/no_fault_1.wav": ("normal", "pump", False, None),
    "default/1.wav": ("normal", "default", False, None),
    "test_rig/1.wav": ("normal", "test_rig", False, None),
    "test1/1.wav": ("normal", "test1", False, None),
    "low_noise_fan/1.wav": ("normal", "low_noise_fan", False, None),
    "anomaly_detection/fan/normal/1.wav": ("normal", "anomaly_detection/fan", False, None),
    "fault_study/fan/train/normal_id_02_1.wav": ("normal", "fault_study/fan", False, "id_02"),
}


@pytest.mark.parametrize(("relative_path", "expected"), EXPECTED_SOURCES.items(), ids=list(EXPECTED_SOURCES))
def test_path_determines_role_machine_and_labels(relative_path, expected, tmp_path):
    (tmp_path / relative_path).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / relative_path).touch()
    sources = find_sources(tmp_path, tmp_path)
    actual = [(source.role, source.machine, source.target, source.attribute) for source in sources]
    assert actual == ([expected] if expected else [])


def test_roles_are_printed_and_sibling_fault_directories_join_their_machine(tmp_path, capsys):
    for name in ("pump_normal/1", "pump_normal/2", "pump_anomaly/1", "fan/1", "fan-faults/1", "\x1b/test/1"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.wav").touch()
    find_sources(tmp_path, tmp_path)
    assert sorted(capsys.readouterr().err.splitlines()) == [
        "Files of ?: 1 unlabelled test in ?/test/",
        "Files of fan: 1 normal in fan/; 1 anomalous in fan-faults/",
        "Files of pump_normal: 2 normal in pump_normal/; 1 anomalous in pump_anomaly/",
    ]


def test_long_recording_is_split_into_clips_in_bounded_memory(tmp_path):
    audio = np.random.default_rng(0).uniform(-1, 1, (600 * RATE_HZ + 5, 2)).astype(np.float32)
    audio[10 * RATE_HZ : 20 * RATE_HZ] = 0
    write_audio(tmp_path / "long.wav", audio)
    tracemalloc.start()
    clips = load_corpus(tmp_path / "long.wav", tmp_path, channels=2).normal
    batch = clips.load_batch([1, 58], 10 * RATE_HZ)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(clips) == 59
    np.testing.assert_array_equal(batch, audio[:-5].reshape(60, -1, 2)[[2, 59]])
    assert peak_bytes < audio.nbytes / 5


def test_unusable_files_are_reported_and_skipped(tmp_path):
    directory = write_clips(tmp_path / "clips")
    expected_digests = [clip.digest for clip in load_corpus(directory, tmp_path).normal.info]
    write_audio(directory / "0-short.wav", make_clip(0)[:RATE_HZ])
    write_audio(directory / "1-silent.wav", 0 * make_clip(0))
    write_audio(directory / "2-nan.wav", np.nan * make_clip(0))
    (directory / "3-text.wav").write_text("not audio")
    corpus = load_corpus(directory, tmp_path)
    causes = (
        "0-short.wav: is too short",
        "1-silent.wav: contains only",
        "2-nan.wav: has NaN",
        "3-text.wav: is",
    )
    assert all(cause in problem for cause, problem in zip(causes, corpus.problems, strict=True))
    assert [clip.digest for clip in corpus.normal.info] == expected_digests
    np.testing.assert_array_equal(corpus.normal[15], make_clip(15)[:, :1])


def test_extra_source_inside_the_recordings_is_not_also_normal(tmp_path):
    noise_path = write_audio(write_clips(tmp_path / "clips") / "room/1.wav", make_clip(30))
    corpus = load_corpus(tmp_path / "clips", tmp_path, extra_sources=[Source(noise_path, "noise")])
    assert (len(corpus.normal), len(corpus.noise)) == (16, 1)


def test_digest_depends_on_the_audio_and_not_on_the_directory(tmp_path):
    directory = write_clips(tmp_path / "clips")
    original_digest = load_corpus(directory, tmp_path).digest
    assert load_corpus(directory.rename(tmp_path / "moved"), tmp_path).digest == original_digest
    write_audio(tmp_path / "moved/3.wav", make_clip(50)[:, :1])
    assert load_corpus(tmp_path / "moved", tmp_path).digest != original_digest


def test_bank_export_provides_operating_modes_and_noise(tmp_path):
    state_options = ("--state", tmp_path / "state")
    for mode, audio in (("slow", make_clip(1, 60)), ("fast", make_clip(2, 30))):
        mode_path = write_audio(tmp_path / f"{mode}.wav", audio)
        run_edge_asd("calibrate", "normal", mode_path, "--name", mode, *state_options)
    noise_path = write_audio(tmp_path / "off.wav", make_clip(3, 20)[:, ::-1] / 9)
    run_edge_asd("calibrate", "noise", noise_path, *state_options)
    run_edge_asd("bank", "export", tmp_path / "bank.zip", *state_options)
    corpus = load_corpus(tmp_path / "bank.zip", tmp_path, 5, None)
    indices_by_machine = corpus.normal.group_by_machine()
    clip_counts = {name.rpartition("/")[2]: len(indices) for name, indices in indices_by_machine.items()}
    assert clip_counts == {"slow": 12, "fast": 6}
    assert [len(corpus.noise.select_machine(machine)) for machine in indices_by_machine] == [16, 16]
    np.testing.assert_allclose(corpus.normal[0], make_clip(1, 60)[: 5 * RATE_HZ], atol=1e-4)

    (tmp_path / "truncated.zip").write_bytes((tmp_path / "bank.zip").read_bytes()[:5000])
    with pytest.raises(EdgeAsdError, match="truncated or damaged"):
        load_corpus(tmp_path / "truncated.zip", tmp_path)


def test_audio_pool_subsamples_evenly_and_skips_unusable_files(tmp_path, monkeypatch):
    monkeypatch.setattr("edge_asd_export.corpus._MAX_POOL_CLIPS", 4)
    write_clips(tmp_path, 10, channels=2)
    write_audio(tmp_path / "0-silent.wav", 0 * make_clip(0))
    (tmp_path / "1-empty.wav").touch()
    pool = load_audio_pool(tmp_path)
    np.testing.assert_array_equal(pool.clips, [make_clip(seed)[:, 0] for seed in (0, 4, 8)])
    assert ["1-empty.wav: is empty" in problem for problem in pool.problems] == [True]
    assert pool.digest != load_audio_pool(None).digest
    with pytest.raises(EdgeAsdError, match="contains no usable audio"):
        load_audio_pool(tmp_path / "0-silent.wav")


@given(st.integers(1, 40), st.integers(1, 40), st.integers(0, 9))
def test_crop_or_tile_returns_a_contiguous_slice_of_the_looped_clip(clip_samples, window_samples, seed):
    audio = np.arange(clip_samples)[:, None] * [1, -1]
    window = crop_or_tile(audio, window_samples, np.random.default_rng(seed))
    np.testing.assert_array_equal(window, audio[(window[0, 0] + np.arange(window_samples)) % clip_samples])
    assert clip_samples < window_samples or window[-1, 0] >= window[0, 0]
