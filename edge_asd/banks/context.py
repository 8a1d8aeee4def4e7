"""The environment of a bank operation: the daemon, or the command line while no daemon is running."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager
from typing import Literal

import numpy as np

from edge_asd.banks.refit import RefitJob, RefitResult, StepCallback
from edge_asd.config.schema import Config, MachineConfig
from edge_asd.models.base import Model
from edge_asd.scoring.bank import Bank

BlockStream = Iterator[np.ndarray | None]
"""float32 (samples, channels) blocks at 16 kHz, and None for a gap. A live stream ends only by raising."""
EventMark = Literal["normal", "fault"]


class CommandContext(ABC):
    records_evidence = False
    """Whether the clip of an open event may still be being written."""

    def __init__(self, config: Config) -> None:
        self.config = config

    @property
    @abstractmethod
    def model(self) -> Model: ...

    @abstractmethod
    def run_refit(self, job: RefitJob, on_step: StepCallback) -> RefitResult: ...

    @abstractmethod
    def capture_audio(self, machine: MachineConfig, calibrating: bool) -> AbstractContextManager[BlockStream]:
        """Stream the machine's channels. While `calibrating`, no new event opens."""

    @abstractmethod
    def mark_event(self, machine_id: str, event_id: str, mark: EventMark | None, note: str | None) -> None:
        """Store an operator's mark with the event. A `mark` of None removes it, and keeps the note."""

    @abstractmethod
    def activate_bank(self, machine_id: str, bank: Bank | None, version_number: int) -> None:
        """Score against `bank` from now on. None means that the machine is not calibrated."""

    def is_machine_stopped(self, machine_id: str) -> bool:
        return False

    def check_writable(self) -> None:  # noqa: B027
        """Raise EdgeAsdError if the state directory must no longer be written."""
