import os
import struct
import tracemalloc

import numpy as np
import psutil
import pytest
import soundfile

from edge_asd.audio import RATE_HZ
from edge_asd.audio.files import BLOCK_S, find_audio, probe_audio, read, read_blocks, read_span
from edge_asd.errors import InputError

LOSSLESS_FORMATS = [
    ("WAV", "PCM_16"),
    ("WAV", "PCM_24"),
    ("WAV", "PCM_32"),
    ("WAV", "FLOAT"),
    ("WAV", "DOUBLE"),
    ("WAVEX", "PCM_24"),
    ("RF64", "PCM_16"),
    ("FLAC", "PCM_16"),
    ("FLAC", "PCM_24"),
]
LOSSY_FORMATS = [("OGG", "VORBIS"), ("MP3", "MPEG_LAYER_III")]


def generate_tones(duration_s, rate_hz, channels=2):
    time_s = np.arange(int(duration_s * rate_hz))[:, None] / rate_hz
    return (0.3 * np.sin(2 * np.pi * 220 * (1 + np.arange(channels)) * time_s)).astype("float32")


def write_file(path, audio, rate_hz=RATE_HZ, container="WAV", subtype="PCM_16"):
    with soundfile.SoundFile(path, "w", rate_hz, audio.shape[1], subtype, format=container) as file:
        for start in range(0, len(audio), rate_hz):  # Vorbis overflows the stack on one long write.
            file.write(audio[start : start + rate_hz])
    return path


def assert_tones(audio, duration_s, atol):
    expected = generate_tones(duration_s, RATE_HZ, audio.shape[1])
    assert audio.dtype == np.float32
    assert len(audio) == len(expected)
    np.testing.assert_allclose(audio[2000:-2000], expected[2000:-2000], atol=atol)


@pytest.mark.parametrize(("container", "subtype"), LOSSLESS_FORMATS + LOSSY_FORMATS)
def test_every_format_decodes_across_block_boundaries(tmp_path, container, subtype):
    path = write_file(
        tmp_path / "Prüfstand 泵.WAV", generate_tones(BLOCK_S + 1, 22_050), 22_050, container, subtype
    )
    assert_tones(read(path), BLOCK_S + 1, 0.03 if (container, subtype) in LOSSY_FORMATS else 1e-3)


@pytest.mark.parametrize("rate_hz", [8_000, 16_000, 44_100, 192_000])
def test_every_sample_rate_is_resampled_to_16_khz(tmp_path, rate_hz):
    path = write_file(tmp_path / "a.wav", generate_tones(2, rate_hz), rate_hz)
    assert (probe_audio(path).rate_hz, probe_audio(path).duration_s) == (rate_hz, 2)
    assert_tones(read(path), 2, 1e-3)


@pytest.mark.parametrize("rate_hz", [4_000, 384_000])
def test_sample_rate_out_of_range_is_rejected(tmp_path, rate_hz):
    with pytest.raises(InputError, match=f"{rate_hz} Hz"):
        probe_audio(write_file(tmp_path / "a.wav", generate_tones(1, rate_hz), rate_hz))


def test_leading_channels_are_selected_without_downmixing(tmp_path):
    path = write_file(tmp_path / "a.wav", generate_tones(1, RATE_HZ, 8))
    assert [read(path, channels).shape[1] for channels in (None, 1, 2)] == [2, 1, 2]
    assert_tones(read(path), 1, 1e-3)


def test_too_few_channels_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"mono\.wav: has 1 channel.*has 2"):
        read(write_file(tmp_path / "mono.wav", generate_tones(1, RATE_HZ, 1)), 2)


@pytest.mark.parametrize(("container", "subtype"), LOSSLESS_FORMATS + LOSSY_FORMATS)
def test_truncated_file_is_rejected(tmp_path, container, subtype):
    noise = np.random.default_rng(0).normal(0, 0.1, (6 * RATE_HZ, 2))
    path = write_file(tmp_path / "cut", noise, RATE_HZ, container, subtype)
    os.truncate(path, path.stat().st_size * 2 // 3)
    with pytest.raises(InputError, match="cut: is cut short"):
        read(path)


@pytest.mark.parametrize(
    "size", [0x7FFF0000, 4 * RATE_HZ + 44, 0x7FFFF000, 0x7FFFFFFF, 0x80000000, 0xFFFFFFFF]
)
def test_wav_with_streaming_size_placeholder_or_file_size_is_read_completely(tmp_path, size):
    path = write_file(tmp_path / "a.wav", generate_tones(1, RATE_HZ))
    content = bytearray(path.read_bytes())
    content[4:8], content[40:44] = struct.pack("<I", min(size + 36, 2**32 - 1)), struct.pack("<I", size)
    path.write_bytes(content)
    assert_tones(read(path), 1, 1e-3)


@pytest.mark.parametrize("declared_bytes", [0, RATE_HZ])
def test_wav_with_unfinalized_header_is_read_completely(tmp_path, declared_bytes):
    path = write_file(tmp_path / "a.wav", generate_tones(5, RATE_HZ))
    content = bytearray(path.read_bytes())
    content[4:8], content[40:44] = struct.pack("<I", declared_bytes + 36), struct.pack("<I", declared_bytes)
    path.write_bytes(content)
    assert_tones(read(path), 5, 1e-3)


def test_zero_riff_size_is_ignored(tmp_path):
    path = write_file(tmp_path / "a.wav", generate_tones(5, RATE_HZ))
    path.write_bytes(b"RIFF" + bytes(4) + path.read_bytes()[8:])
    assert_tones(read(path), 5, 1e-3)


@pytest.mark.parametrize("noise_range", [slice(0, 44_100), slice(-44_100, None)])
@pytest.mark.parametrize("id3_tag", [b"", b"ID3\3\0\0\0\x08\0\0" + bytes(1 << 17)], ids=["bare", "id3_tag"])
def test_mp3_without_length_tag_is_read_completely(tmp_path, noise_range, id3_tag):
    audio = np.zeros((5 * 44_100, 2))
    audio[noise_range] = np.random.default_rng(0).normal(0, 0.1, (44_100, 2))
    path = write_file(tmp_path / "a.mp3", audio, 44_100, "MP3", "MPEG_LAYER_III")
    content = path.read_bytes()
    path.write_bytes(id3_tag + content[content.index(b"\xff\xfb", 100) :])
    assert [probe_audio(path).duration_s, len(read(path)) / RATE_HZ] == pytest.approx([5, 5], abs=0.1)
    assert len(read_span(path, 3, 1)) == RATE_HZ


@pytest.mark.parametrize(("container", "subtype"), [("WAV", "PCM_16"), ("FLAC", "PCM_24"), *LOSSY_FORMATS])
def test_read_span_matches_slice_of_full_read(tmp_path, container, subtype):
    sweep = 0.3 * np.sin(2 * np.pi * 100 * (np.arange(5 * 22_050)[:, None] / 22_050) ** 2)
    path = write_file(tmp_path / "a", sweep, 22_050, container, subtype)
    np.testing.assert_allclose(read_span(path, 3, 9)[2000:], read(path)[3 * RATE_HZ + 2000 :], atol=0.01)


def test_flac_with_unknown_length_is_read_completely(tmp_path):
    path = write_file(tmp_path / "a.flac", generate_tones(2, RATE_HZ), container="FLAC")
    content = bytearray(path.read_bytes())
    content[22:26] = bytes(4)  # The length in STREAMINFO.
    path.write_bytes(content)
    assert probe_audio(path).duration_s == 2
    assert_tones(read(path), 2, 1e-3)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 1e30])
def test_invalid_sample_error_includes_its_offset(tmp_path, value):
    audio = generate_tones(20, RATE_HZ)
    audio[18 * RATE_HZ, 1] = value
    with pytest.raises(InputError, match=r"a\.wav: has NaN.* at 18\.0 s"):
        read(write_file(tmp_path / "a.wav", audio, subtype="FLOAT"))


@pytest.mark.parametrize(
    ("create_path", "cause"),
    [
        (lambda path: None, "No such file"),
        (lambda path: path.touch(), "is empty"),
        (lambda path: write_file(path, np.zeros((0, 1))), "is empty"),
        (lambda path: path.write_text("plain text, not audio\n" * 99), "not WAV, FLAC"),
        (lambda path: path.mkdir(), "holds no WAV"),
        (os.mkfifo, "not a regular file"),
    ],
)
def test_non_audio_path_error_includes_the_cause(tmp_path, create_path, cause):
    create_path(tmp_path / "a.wav")
    descriptor_count = psutil.Process().num_fds()
    with pytest.raises(InputError, match=rf"a\.wav: .*{cause}"):
        read(*find_audio([tmp_path / "a.wav"]))
    assert psutil.Process().num_fds() <= descriptor_count


def test_non_utf8_file_name_is_read(tmp_path):
    write_file(tmp_path / "a.wav", generate_tones(1, RATE_HZ)).rename(tmp_path / os.fsdecode(b"Pr\xfcf.wav"))
    assert len(read(*find_audio([tmp_path]))) == RATE_HZ


def test_find_audio_sorts_naturally_and_skips_other_files_and_symlink_cycles(tmp_path):
    (tmp_path / "day").mkdir()
    (tmp_path / "day/loop").symlink_to(tmp_path)
    for name in ["r10.WAV", "r2.flac", "day/x.Mp3", "._r2.flac", "notes.txt", "voice.m4a"]:
        (tmp_path / name).touch()
    paths = [str(path.relative_to(tmp_path)) for path in find_audio([tmp_path])]
    assert paths == ["day/x.Mp3", "r2.flac", "r10.WAV", "voice.m4a"]


def test_peak_memory_is_independent_of_duration(tmp_path):
    def measure_peak_bytes(duration_s):
        path = write_file(tmp_path / "a.wav", np.zeros((duration_s * RATE_HZ, 2), "int16"))
        tracemalloc.start()
        assert sum(len(block) for block in read_blocks(path)) == duration_s * RATE_HZ
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(600) < 1.2 * measure_peak_bytes(60)


def test_real_recorder_files_are_read(data_directory):
    for path in find_audio([data_directory / "raw"]):
        assert len(read(path)) == pytest.approx(probe_audio(path).duration_s * RATE_HZ, abs=1)
