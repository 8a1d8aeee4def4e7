"""The capture process: `child.py` lists the input devices, and `child.py DEVICE CHANNELS` records from one.

It writes one header line of JSON, then blocks: float32 frames, and a byte that is 1 after an overflow.
There is one process per device, so it imports no large library, not even NumPy.
"""

import ctypes
import json
import os
import re
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any, BinaryIO

from edge_asd.utils.process import exit_with_parent

READ_FRAMES = 512  # Small enough that an ALSA plugin that reads from a pipe gets no short read.
BLOCK_S = 0.25
BUFFER_S = 0.5
CONVERTER_NAME = "edge_asd_converter"
_INVALID_CHANNEL_COUNT, _UNSUPPORTED_FORMAT = -9998, -9994  # PaErrorCode


def get_stable_name(portaudio_name: str, asound_directory: Path = Path("/proc/asound")) -> str:
    """Return a name based on the ALSA card ID. PortAudio's contains the card number, which can change."""
    match = re.search(r"\(hw:(\d+),(\d+)\)$", portaudio_name)
    if not match:
        return portaudio_name
    card_id = (asound_directory / f"card{match[1]}" / "id").read_text().strip()
    return normalize_device_name(f"hw:CARD={card_id},DEV={match[2]}")


def normalize_device_name(name: str) -> str:
    """Return the same name for hw:USB, hw:USB,0, hw:CARD=USB and hw:CARD=USB,DEV=0. Likewise for plughw."""
    match = re.fullmatch(r"((?:plug)?hw):(?:CARD=)?([^,]+)(?:,(?:DEV=)?(\d+))?", name)
    if not match:
        return name
    return f"{match[1]}:CARD={match[2]}" + (f",DEV={match[3]}" if int(match[3] or 0) else "")


def get_hardware_name(name: str) -> str:
    """Return the hw: device below a plughw: device, and any other name unchanged."""
    return re.sub("^plughw:", "hw:", name)


def _define_converter(device: str) -> None:
    """Add a plug PCM on `device` to this process's ALSA configuration, before PortAudio reads it.

    PortAudio lists no plughw: devices, and lacks some sample formats, such as S24_LE.
    """
    with suppress(OSError):  # Without ALSA, the device can still be opened directly.
        alsa, source = ctypes.CDLL("libasound.so.2"), ctypes.c_void_p()
        slave = json.dumps(device, ensure_ascii=False)
        text = f"pcm.{CONVERTER_NAME} {{ type plug; slave.pcm {slave} }}".encode(errors="surrogateescape")
        size = ctypes.c_ssize_t(len(text))
        if alsa.snd_config_update() >= 0 and not alsa.snd_input_buffer_open(ctypes.byref(source), text, size):
            alsa.snd_config_load(ctypes.c_void_p.in_dll(alsa, "snd_config"), source)
            alsa.snd_input_close(source)


def _open_stream(
    sounddevice: Any, indices: list[int], native_info: dict[str, Any], channel_count: int
) -> Any:
    """Return a started stream on the first of the devices `indices` that has a usable sample format."""
    max_count, errors = native_info["max_input_channels"], []
    for index in indices:
        # A card may accept only some counts. If one channel is requested from a stereo card, ALSA downmixes.
        for count in range(min(max(channel_count, 2), max_count), max_count + 1):
            try:
                stream = sounddevice.RawInputStream(
                    native_info["default_samplerate"],
                    device=index,
                    channels=count,
                    dtype="float32",
                    latency=BUFFER_S,
                )
                stream.start()
                return stream
            except sounddevice.PortAudioError as error:
                errors.append(error)
                if error.args[1:2] != (_INVALID_CHANNEL_COUNT,):
                    break
        if errors[-1].args[1:2] != (_UNSUPPORTED_FORMAT,):
            break
    raise errors[-1]


def _write_header(output: BinaryIO, **fields: Any) -> None:
    output.write(json.dumps(fields).encode() + b"\n")
    output.flush()


def main(output: BinaryIO, device: str | None = None, channels: str = "1") -> None:
    if device is not None:
        _define_converter(device)
    try:
        import sounddevice
    except OSError:
        return _write_header(output, no_portaudio=True)
    except Exception as error:  # The import initializes PortAudio, so PortAudioError is not importable yet.
        return _write_header(output, error=f"failed: {error}")
    inputs = {
        get_stable_name(info["name"]): info
        for info in sounddevice.query_devices()
        if info["max_input_channels"]
    }
    if device is None:
        return _write_header(output, inputs=inputs)
    converter_info, is_plughw = inputs.get(CONVERTER_NAME), device != get_hardware_name(device)
    native_info = inputs.get(get_hardware_name(device), converter_info if is_plughw else None)
    candidates = [converter_info] if is_plughw else [native_info, converter_info]
    indices = [info["index"] for info in candidates if info]
    if not native_info or not indices:  # PortAudio does not list a device that it cannot open.
        return _write_header(output, error="is absent, or busy with another program")
    try:
        stream = _open_stream(sounddevice, indices, native_info, int(channels))
    except sounddevice.PortAudioError as error:
        return _write_header(output, error=f"cannot be opened: {error.args[0]}")
    read_count = round(stream.samplerate * BLOCK_S / READ_FRAMES)
    _write_header(
        output, rate_hz=round(stream.samplerate), channels=stream.channels, frames=read_count * READ_FRAMES
    )
    while True:
        buffers, overflows = zip(*(stream.read(READ_FRAMES) for _ in range(read_count)), strict=True)
        output.write(b"".join((*buffers, bytes([any(overflows)]))))
        output.flush()


if __name__ == "__main__":
    exit_with_parent()
    try:
        main(sys.stdout.buffer, *sys.argv[1:])
    finally:
        os._exit(0)  # Closing a broken stream can block indefinitely.
