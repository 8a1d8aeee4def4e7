"""Validation of decoded or caller-supplied sample arrays, and their conversion to blocks at 16 kHz."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from edge_asd.audio.channels import ChannelMap, select_channels, take_columns
from edge_asd.audio.resample import Resampler
from edge_asd.errors import InputError

MIN_RATE_HZ, MAX_RATE_HZ = 8_000, 192_000
BLOCK_S = 16
_MAX_CHANNELS = 1024
_MAX_AMPLITUDE = 1e6  # Floats may exceed full scale, but squares of larger ones overflow in the front end.

BlockValidator = Callable[[np.ndarray, float, np.ndarray], None]
"""Receives float samples, their rate in Hz, and the same at 16 kHz, before a consumer. Raises InputError."""


def validate_sample_rate(name: object, rate_hz: float) -> None:
    if not MIN_RATE_HZ <= rate_hz <= MAX_RATE_HZ:
        raise InputError(f"{name}: is sampled at {rate_hz} Hz; expected {MIN_RATE_HZ} to {MAX_RATE_HZ} Hz.")


def convert_to_blocks(
    name: object,
    arrays: Iterable[np.ndarray],
    rate_hz: float,
    channels: int | None = None,
    channel_map: ChannelMap = None,
    validate_block: BlockValidator | None = None,
) -> Iterator[np.ndarray]:
    """Yield consecutive `arrays` as float32 (samples, channels) at 16 kHz. Errors begin with `name`.

    arrays: (samples,) or (samples, channels); floats with a full scale of 1, int16 or int32.
    channels, channel_map: see `select_channels`. An array with one or two columns is always close first.
    """
    validate_sample_rate(name, rate_hz)
    resampler, sample_offset, block_samples = None, 0, int(BLOCK_S * rate_hz)
    for array in arrays:
        array = _ensure_2d(name, np.asarray(array))
        columns = select_channels(name, array.shape[1], channels, channel_map if array.shape[1] > 2 else None)
        channels = len(columns)
        resampler = resampler or Resampler(rate_hz, channels)
        for start in range(0, len(array), block_samples):
            block = take_columns(array[start : start + block_samples], columns)
            if block.dtype.kind == "i":
                block = np.multiply(block, np.float32(2 ** (1 - 8 * block.itemsize)), dtype=np.float32)
            elif not max(block.max(), -block.min()) <= _MAX_AMPLITUDE:
                offset_s = (sample_offset + np.argmin((abs(block) <= _MAX_AMPLITUDE).all(axis=1))) / rate_hz
                raise InputError(
                    f"{name}: has NaN, infinite or out-of-range samples at {offset_s:.1f} s; full scale is 1."
                )
            sample_offset += len(block)
            resampled = resampler.push_block(block)
            if validate_block:
                validate_block(block, rate_hz, resampled)
            if len(resampled):
                yield resampled
    if resampler and len(tail := resampler.flush()):
        yield tail


def _ensure_2d(name: object, array: np.ndarray) -> np.ndarray:
    """Validate the dtype and shape of `array`, and return it as (samples, channels)."""
    if array.dtype not in (np.int16, np.int32, np.float32, np.float64):
        raise InputError(f"{name}: has {array.dtype} samples; expected float32, float64, int16 or int32.")
    if array.ndim == 1:
        return array[:, None]
    if array.ndim != 2 or not 0 < array.shape[1] <= _MAX_CHANNELS:
        raise InputError(
            f"{name}: has the shape {array.shape}; expected (samples,) or (samples, channels). "
            "Transpose a channels-first array."
        )
    return array
