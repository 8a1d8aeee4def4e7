"""Files as recorders, phones, ffmpeg and `cat` produce them."""

import os
import select
import shutil
import socket
import struct
import subprocess
import sys

import av
import numpy as np
import pytest
import soundfile
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_asd.audio import RATE_HZ
from edge_asd.audio.files import probe_audio, read, read_span
from edge_asd.errors import InputError

SOUNDFILE_SUBTYPES = {"wav": "PCM_24", "rf64": "PCM_16", "w64": "PCM_16", "aiff": "PCM_16", "caf": "PCM_16"}
SOUNDFILE_SUBTYPES |= {"ogg": "VORBIS"}
CODECS = {"flac": "flac", "opus": "libopus", "mp3": "libmp3lame", "m4a": "aac", "aac": "aac", "mka": "flac"}
SUFFIXES = [*SOUNDFILE_SUBTYPES, *CODECS]


def generate_tone(frequency_hz, duration_s=3, rate_hz=48_000, channel_count=2):
    tone = 0.3 * np.sin(2 * np.pi * frequency_hz * np.arange(duration_s * rate_hz) / rate_hz)
    return np.tile(tone[:, None], channel_count).astype(np.float32)


def encode_file(path, audio, codec, rate_hz=48_000, layout="stereo", format_name=None, **options):
    with av.open(str(path), "w", format=format_name, options=options) as container:
        stream = container.add_stream(codec, rate=rate_hz, layout=layout)
        for start in range(0, len(audio), 4800):
            frame = av.AudioFrame.from_ndarray(audio[start : start + 4800].reshape(1, -1), "flt", layout)
            frame.sample_rate, frame.pts = rate_hz, start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def write_tone(path, frequency_hz=440, rate_hz=48_000):
    audio, suffix = generate_tone(frequency_hz, rate_hz=rate_hz), path.suffix[1:]
    if suffix in CODECS:
        return encode_file(path, audio, CODECS[suffix], rate_hz)
    soundfile.write(path, audio, rate_hz, SOUNDFILE_SUBTYPES[suffix])
    return path


def assert_tone(audio, frequency_hz):
    """Check the first second of channel 0."""
    amplitudes = 2 * abs(np.fft.rfft(audio[:RATE_HZ, 0])) / RATE_HZ
    assert amplitudes.argmax() == frequency_hz
    assert amplitudes.max() == pytest.approx(0.3, rel=0.1)


@pytest.mark.parametrize("suffix", SUFFIXES)
def test_joined_files_are_read_completely(tmp_path, suffix):
    second_rate_hz = 48_000 if suffix == "aac" else 24_000
    first = write_tone(tmp_path / f"a.{suffix}").read_bytes()
    second = write_tone(tmp_path / f"b.{suffix}", 900, second_rate_hz).read_bytes()
    (path := tmp_path / "joined").write_bytes(first + second)
    audio = read(path)
    assert [len(audio) / RATE_HZ, probe_audio(path).duration_s] == pytest.approx([6, 6], abs=0.15)
    assert_tone(audio[RATE_HZ:], 440)
    assert_tone(audio[4 * RATE_HZ :], 900)
    assert_tone(read_span(path, 4.5, 1), 900)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("complete_part_count", [0, 1])
def test_truncated_file_is_named(tmp_path, suffix, complete_part_count):
    content = write_tone(path := tmp_path / f"a.{suffix}").read_bytes()
    path.write_bytes(content * complete_part_count + content[: len(content) * 3 // 4 + 1])
    with pytest.raises(InputError, match=rf"a\.{suffix}: is cut short"):
        read(path)


@pytest.mark.parametrize("suffix", ["flac", "ogg", "opus"])
def test_damage_within_a_file_is_named(tmp_path, suffix):
    content = write_tone(path := tmp_path / f"a.{suffix}").read_bytes()
    middle = len(content) * 2 // 3
    path.write_bytes(content[:middle] + bytes(50) + content[middle + 50 :])
    with pytest.raises(InputError, match="damaged"):
        read(path)


def test_joined_wav_streams_are_read_without_the_second_header(tmp_path):
    content = bytearray(write_tone(path := tmp_path / "a.wav", rate_hz=RATE_HZ).read_bytes())
    expected = read(path)
    content[4:8], content[40:44] = struct.pack("<I", 2**31 + 36), struct.pack("<I", 2**31)
    path.write_bytes(2 * content)
    np.testing.assert_array_equal(read(path), np.concatenate([expected, expected]))


def test_joined_mp3_files_without_length_tags_are_read_completely(tmp_path):
    path = encode_file(tmp_path / "a.mp3", generate_tone(440), "libmp3lame", write_xing="0")
    path.write_bytes(2 * path.read_bytes())
    assert len(read(path)) / RATE_HZ == pytest.approx(6, abs=0.15)


@pytest.mark.parametrize(
    "trailer",
    [b"LIST" + struct.pack("<I", 1 << 17) + bytes(1 << 17), b"TAG" + bytes(125)],
    ids=["chunk", "id3"],
)
def test_metadata_after_wav_samples_is_not_audio(tmp_path, trailer):
    path = write_tone(tmp_path / "a.wav")
    path.write_bytes(path.read_bytes() + trailer)
    assert len(read(path)) == 3 * RATE_HZ


@pytest.mark.parametrize(("suffix", "codec"), [("ogg", "flac"), ("opus", "libopus"), ("flac", "flac")])
def test_ffmpeg_segments_are_read(tmp_path, suffix, codec):
    encode_file(
        tmp_path / f"%d.{suffix}", generate_tone(440, 6), codec, format_name="segment", segment_time="2.1"
    )
    segments = [read(path) for path in tmp_path.iterdir()]
    assert len(segments) == 3
    assert sum(map(len, segments)) / RATE_HZ == pytest.approx(6, abs=0.1)


def test_m4a_with_eight_planar_channels_is_read(tmp_path):
    assert_tone(
        read(
            encode_file(
                tmp_path / "a.m4a", generate_tone(440, 2, channel_count=8), "alac", layout="7.1(wide)"
            )
        ),
        440,
    )


def test_tag_that_is_not_utf8_is_ignored(tmp_path):
    with soundfile.SoundFile(path := tmp_path / "a.flac", "w", RATE_HZ, 2) as file:
        file.title = "Pruef"
        file.write(generate_tone(440, rate_hz=RATE_HZ))
    path.write_bytes(path.read_bytes().replace(b"Pruef", b"Pr\xfcf "))
    assert_tone(read(path), 440)


@pytest.mark.skipif(not shutil.which("arecord"), reason="needs arecord")
@pytest.mark.parametrize("mask", [-1, 0xFFFFFF], ids=["sign_extended", "zero_padded"])
def test_arecord_s24_le_is_read_at_its_level(tmp_path, mask):
    ((generate_tone(440) * 2**23).astype("<i4") & mask).tofile(raw_path := tmp_path / "input.raw")
    (config_path := tmp_path / "asound.conf").write_text(
        'pcm.vmic { type file; slave.pcm { type null }; file "/dev/null"; format raw; '
        f'infile "{raw_path}" }}'
    )
    command = ["arecord", "-q", "-Dvmic", "-fS24_LE", "-r48000", "-c2", "-d2", path := tmp_path / "a.wav"]
    subprocess.run(command, env=os.environ | {"ALSA_CONFIG_PATH": str(config_path)}, check=True)
    assert_tone(read(path), 440)
    path.write_bytes(path.read_bytes()[:44] + (generate_tone(440, 2) * 2**31).astype("<i4").tobytes())
    with pytest.raises(InputError, match="not in the low 3 bytes"):
        read(path)


@pytest.mark.parametrize(
    ("name", "template"),
    [
        ("a.ffconcat", "ffconcat version 1.0\nfile {target}\n"),
        (
            "a.m3u8",
            "#EXTM3U\n#EXT-X-TARGETDURATION:3\n#EXT-X-MEDIA-SEQUENCE:0\n#EXTINF:3,\n{target}\n#EXT-X-ENDLIST\n",
        ),
    ],
    ids=["concat", "hls"],
)
def test_playlist_opens_neither_a_file_nor_an_address(tmp_path, monkeypatch, name, template):
    monkeypatch.chdir(tmp_path)
    write_tone(tmp_path / "other.mp3")
    (path := tmp_path / name).write_text(template.format(target="other.mp3"))
    with av.open(str(path)) as container:  # An unrestricted FFmpeg follows this playlist.
        assert next(container.decode(audio=0)).samples
    with socket.create_server(("127.0.0.1", 0)) as listener:
        for target in "other.mp3", f"http://127.0.0.1:{listener.getsockname()[1]}/other.mp3":
            path.write_text(template.format(target=target))
            with pytest.raises(InputError, match="is not WAV"):
                read(path)
        assert not select.select([listener], [], [], 0)[0]


def test_file_name_is_not_taken_for_a_url(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tone(tmp_path / "other.flac", 900)
    write_tone(tmp_path / "a.flac").rename("concat:other.flac")
    assert_tone(read("concat:other.flac"), 440)


def test_ffmpeg_is_loaded_only_to_read_a_compressed_file(tmp_path):
    code = (
        "import sys, edge_asd.api, edge_asd.cli.run, edge_asd.daemon.live\n"
        "from edge_asd.audio.files import read\n"
        "for path in sys.argv[1:]: print('av' in sys.modules); read(path)\n"
        "print('av' in sys.modules)"
    )
    paths = [write_tone(tmp_path / name) for name in ("a.wav", "a.flac")]
    assert subprocess.check_output([sys.executable, "-c", code, *paths]).split() == [
        b"False",
        b"False",
        b"True",
    ]


@pytest.fixture(scope="module")
def sample_paths(tmp_path_factory):
    directory = tmp_path_factory.mktemp("samples")
    return [write_tone(directory / f"a.{suffix}", rate_hz=16_000) for suffix in SUFFIXES]


@settings(max_examples=150)
@given(
    st.integers(0, len(SUFFIXES) - 1), st.integers(0, 80), st.binary(min_size=1, max_size=8), st.booleans()
)
def test_corrupt_header_is_read_or_named(sample_paths, index, offset, replacement, truncate):
    content, path = sample_paths[index].read_bytes(), sample_paths[index].with_name("corrupt")
    path.write_bytes(
        content[:offset] + replacement + (b"" if truncate else content[offset + len(replacement) :])
    )
    try:
        assert probe_audio(path).duration_s >= 0
        assert np.isfinite(read(path)).all()
    except InputError as error:
        assert str(error).startswith(f"{path}: ")
