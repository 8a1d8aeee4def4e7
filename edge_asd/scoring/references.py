"""The recordings that a bank is fitted from."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal

import numpy as np

from edge_asd.utils.formatting import Span


@dataclass(frozen=True)
class Reference:
    name: str
    blocks: Callable[[], Iterable[np.ndarray]]
    """Reads the recording from its start, as blocks (samples, channels) at 16 kHz."""
    kind: Literal["normal", "noise", "fault", "peer"] = "normal"
    """A peer is normal audio of the machine on which a shared fault was recorded, with that fault's label."""
    label: str | None = None
    """The name of the operating mode or of the fault."""
    approved: bool = False
    """An operator marked it normal: it contributes entries, but does not raise the threshold."""
    target: bool = False
    """It is from DCASE's target domain, which SMOTE oversamples."""
    excluded: tuple[Span, ...] = ()
    """Spans in seconds that a user has left out of the calibration."""
    included: tuple[Span, ...] = ()
    """Spans in seconds that a user has declared normal, even if they are outliers."""
    read_range: Callable[[int, int], np.ndarray] | None = None
    """Random access for `read_samples`. Without it, every call iterates `blocks` from the start."""

    def read_samples(self, start: int, stop: int) -> np.ndarray:
        """Return (samples, channels) from `start` (at least 0) to `stop`, or to the recording's end."""
        if self.read_range:
            return self.read_range(start, stop)
        parts, offset = [], 0
        for block in self.blocks():
            parts.append(block[max(0, start - offset) : stop - offset].copy())
            if (offset := offset + len(block)) >= stop:
                break
        return np.concatenate(parts)
