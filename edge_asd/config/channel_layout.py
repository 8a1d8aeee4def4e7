"""The channels of a recording that hold a machine's microphones."""

import os
import re
from dataclasses import dataclass
from pathlib import Path

from edge_asd.config.schema import Config

# The comment that store/evidence.py writes into the header of each clip.
_CLIP_COMMENT_PATTERN = re.compile(rb'\{"version": \d+, "start": \d[\d.]*\}')
_HEADER_BYTES = 4096


@dataclass(frozen=True)
class ChannelLayout:
    """channels: close first. None, as without a config, means the leading channels of a recording."""

    channels: tuple[int, ...] | None = None
    state_dir: Path | None = None

    @classmethod
    def from_config(cls, config: Config) -> "ChannelLayout":
        """Return the layout of the selected machine."""
        machine = config.get_single_machine()
        is_configured = bool({"close_channel", "far_channel"} & machine.model_fields_set)
        return cls(machine.channels if is_configured else None, Path(os.path.realpath(config.state_dir)))

    def get_channel_map(self, path: Path) -> tuple[int, ...] | None:
        """Evidence clips and reference audio are stored close first, whatever the card's wiring."""
        parents = Path(os.path.realpath(path)).parents
        is_stored = self.state_dir and any(self.state_dir / name in parents for name in ("evidence", "banks"))
        return None if is_stored or (self.channels and _is_evidence_clip(path)) else self.channels


def _is_evidence_clip(path: Path) -> bool:
    """Identify a copied or exported clip by its comment. The decoder reports an unreadable `path`."""
    try:
        if not path.is_file():  # Opening a FIFO would block.
            return False
        with path.open("rb") as file:
            return bool(_CLIP_COMMENT_PATTERN.search(file.read(_HEADER_BYTES)))
    except OSError:
        return False
