"""Regroups blocks of any size into whole hops, so that later stages are independent of the block size."""

import numpy as np

from edge_asd.audio import RATE_HZ

HOP_SAMPLES = RATE_HZ


class HopBuffer:
    def __init__(self) -> None:
        self._pending_blocks: list[np.ndarray] = []
        self._pending_samples = 0

    def push_block(self, block: np.ndarray) -> np.ndarray:
        """Return the hops that `block` completes, as (k * HOP_SAMPLES, channels); k may be 0."""
        self._pending_samples += len(block)
        if self._pending_samples < HOP_SAMPLES:
            self._pending_blocks.append(block.copy())
            return block[:0]
        audio = np.concatenate([*self._pending_blocks, block]) if self._pending_blocks else block
        self._pending_samples %= HOP_SAMPLES
        complete_samples = len(audio) - self._pending_samples
        self._pending_blocks = [audio[complete_samples:].copy()] if self._pending_samples else []
        return audio[:complete_samples]
