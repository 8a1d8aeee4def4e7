"""Selects the close and the far microphone among the channels of a recording."""

import numpy as np

from edge_asd.errors import InputError

ChannelMap = tuple[int, ...] | None
"""A machine's channels on its sound card, close first. None means the leading channels."""


def select_channels(
    name: object, channel_count: int, required_count: int | None, channel_map: ChannelMap
) -> tuple[int, ...]:
    """Return the indices of the microphones in a recording with `channel_count` channels, close first.

    A recording that has the channels of `channel_map` is one of the whole card. A mono or stereo recording
    that lacks them is one of this machine's microphones alone.

    required_count: the number of microphones that the bank has. None takes up to two.
    """
    columns = (channel_map or ())[:required_count]
    if columns and max(columns) < channel_count and len(columns) >= (required_count or 0):
        return columns
    if channel_map and channel_map != (0,) and channel_count > 2:
        if max(columns) < channel_count:
            raise InputError(
                f"{name}: the calibration has two microphones, but the machine has no far_channel to select "
                f"among the {channel_count} channels. Set it, or calibrate on one microphone."
            )
        raise InputError(
            f"{name}: has the channels 0 to {channel_count - 1}, but the machine's close_channel or "
            f"far_channel is {max(columns)}. Record all channels of the card, or only this machine's."
        )
    if channel_count < (required_count or 0):
        raise InputError(
            f"{name}: has {channel_count} channel, but the calibration has {required_count} (close and far). "
            "Record both microphones, or calibrate on one."
        )
    return tuple(range(required_count or min(channel_count, 2)))


def take_columns(samples: np.ndarray, columns: tuple[int, ...]) -> np.ndarray:
    """Return `samples[:, columns]`, as a view if the columns are adjacent."""
    if columns[-1] - columns[0] == len(columns) - 1:
        return samples[:, columns[0] : columns[-1] + 1]
    return samples[:, columns]
