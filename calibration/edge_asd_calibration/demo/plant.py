"""The simulated plant of `demo --web`: its machines, their past faults and their audio."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from edge_asd.audio import RATE_HZ, synthetic
from edge_asd.store.history import ResolutionAction

HISTORY_DAYS = 42
_SNR_DB = 8
_BLOCK_S = 19  # Generating a block delays the daemon, so it is short.
_CROSSFADE_SAMPLES = RATE_HZ // 4
_FAULT_GAIN, _FAULT_RAMP_S = 0.8, 8


@dataclass(frozen=True)
class PastFault:
    """`kind` is one of synthetic.FAULTS. Without an `action`, the event awaits acknowledgement."""

    kind: str
    age_days: float
    cause: str | None = None
    action: ResolutionAction | None = None
    note: str | None = None


@dataclass(frozen=True)
class PlantMachine:
    id: str
    display_name: str
    location: str
    seed: int
    past_faults: tuple[PastFault, ...] = ()
    live_fault: str | None = None
    stops_at_night: bool = False


MACHINES = (
    PlantMachine(
        "pump-1",
        "Cooling water pump",
        "Utilities",
        3,
        (PastFault("tone", 27.3, "Loose coupling guard", "adjusted", "Two bolts tightened"),),
        live_fault="bearing",
    ),
    PlantMachine(
        "fan-2",
        "Extraction fan",
        "Paint shop",
        1,
        (PastFault("bearing", 11.8, "Worn drive-end bearing", "replaced", "Pitting on the outer race"),),
    ),
    PlantMachine("compressor-3", "Screw compressor", "Utilities", 2, (PastFault("leak", 0.3),)),
    PlantMachine("conveyor-4", "Infeed conveyor", "Packaging", 4, stops_at_night=True),
)


class AudioSimulator:
    """Endless audio of one machine, which never repeats. Setting `fault` fades it in, and None ends it."""

    def __init__(self, machine: PlantMachine, first_seed: int) -> None:
        self.machine = machine
        self.fault: str | None = None
        self._fault_level = 0.0
        self._first_seed = first_seed
        self._healthy_chunks = self._generate_chunks(None)
        self._fault_chunks: Iterator[np.ndarray] | None = None

    def read_chunk(self) -> np.ndarray:
        """Return the next second, as float32 (RATE_HZ, 2)."""
        chunk = next(self._healthy_chunks)
        if not self.fault:
            self._fault_level, self._fault_chunks = 0, None
            return chunk
        self._fault_chunks = self._fault_chunks or self._generate_chunks(self.fault)
        self._fault_level = min(1, self._fault_level + 1 / _FAULT_RAMP_S)
        return chunk + self._fault_level * next(self._fault_chunks)

    def _generate_chunks(self, fault: str | None) -> Iterator[np.ndarray]:
        """Yield the healthy machine, or else only the sound that `fault` adds."""
        angles = np.linspace(0, np.pi / 2, _CROSSFADE_SAMPLES, dtype=np.float32)[:, None]
        tail = None
        for seed in itertools.count(self._first_seed):
            if fault:
                signal = synthetic.generate_fault(fault, _BLOCK_S + 1, self.machine.seed)
                block = synthetic.simulate_two_microphones(
                    _FAULT_GAIN * synthetic.MACHINE_RMS * signal, np.inf
                )
            else:
                signal = synthetic.Machine(self.machine.seed).generate_audio(_BLOCK_S + 1, seed)
                block = synthetic.simulate_two_microphones(signal, _SNR_DB, seed)
            if tail is not None:  # A discontinuity would be scored as an impact.
                block[:_CROSSFADE_SAMPLES] = (
                    np.sin(angles) * block[:_CROSSFADE_SAMPLES] + np.cos(angles) * tail
                )
            tail = block[_BLOCK_S * RATE_HZ :][:_CROSSFADE_SAMPLES]
            yield from np.split(block[: _BLOCK_S * RATE_HZ], _BLOCK_S)
