"""The audio of one capture device, resampled to 16 kHz."""

from collections.abc import Iterator, Sequence

import numpy as np

from edge_asd.audio.resample import Resampler
from edge_asd.capture.cards import get_device_name
from edge_asd.capture.process import CaptureError, CaptureProcess

STALL_TIMEOUT_S = 2.5  # Leaves time to publish the failure within 5 s.


class CaptureStream(CaptureProcess):
    """A context manager that keeps `device` open at its native sample rate."""

    def __init__(self, device: str | None, channels: Sequence[int]) -> None:
        self._channels = list(channels)
        name = get_device_name(device)
        super().__init__(f"sound card {name}", name, str(max(channels) + 1))

    def get_missing_channels(self) -> dict[int, str]:
        """Return an error message for each requested channel that the device does not have."""
        channel_count = self.header["channels"]
        return {
            channel: f"{self._label} has no channel {channel}: it has {channel_count}, counted from 0"
            for channel in self._channels
            if channel >= channel_count
        }

    def read_blocks(self, allow_missing_channels: bool = False) -> Iterator[np.ndarray | None]:
        """Yield float32 (samples, channels), or None for an overflow, until a CaptureError is raised.

        allow_missing_channels: omit the channels that the device does not have, unless all are missing.
        """
        missing_channels = self.get_missing_channels()
        channels = [channel for channel in self._channels if channel not in missing_channels]
        if missing_channels and not (allow_missing_channels and len(missing_channels) < len(self._channels)):
            raise CaptureError(missing_channels[min(missing_channels)])
        rate_hz, channel_count, frame_count = (self.header[key] for key in ("rate_hz", "channels", "frames"))
        uses_all_channels = channels == list(range(channel_count))
        resampler = Resampler(rate_hz, len(channels))
        while True:
            data = self.read_bytes(4 * frame_count * channel_count + 1, STALL_TIMEOUT_S)
            has_overflowed = data.pop()
            if has_overflowed:
                resampler = Resampler(rate_hz, len(channels))
                yield None
            else:
                block = np.frombuffer(data, np.float32).reshape(frame_count, channel_count)
                yield resampler.push_block(block if uses_all_channels else block.take(channels, axis=1))
