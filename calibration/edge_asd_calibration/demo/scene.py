"""The demo's synthetic audio: a machine with background noise, at a close and a far microphone."""

from pathlib import Path

import numpy as np
import soundfile

from edge_asd.audio import RATE_HZ, synthetic

CALIBRATION_DURATION_S, SCENARIO_DURATION_S = 180, 150
DOOR_SLAM_S, FAULT_START_S, FAULT_END_S = 20, 45, 100
CAPTIONS = {
    DOOR_SLAM_S: "A door slams.",
    FAULT_START_S: "A bearing begins to fail.",
    FAULT_END_S: "The bearing is replaced.",
}
_MACHINE = synthetic.Machine(3)
_SNR_DB = 5


def write_calibration_audio(path: Path) -> None:
    machine_audio = _MACHINE.generate_audio(CALIBRATION_DURATION_S, 1)
    soundfile.write(path, synthetic.simulate_two_microphones(machine_audio, _SNR_DB, 1), RATE_HZ)


def write_scenario_audio(path: Path) -> None:
    """Write a second recording of the same machine, containing the events of CAPTIONS."""
    machine_audio = _MACHINE.generate_audio(SCENARIO_DURATION_S, 2)
    fault_audio = synthetic.generate_fault("bearing", FAULT_END_S - FAULT_START_S)
    ramp = np.minimum(1, np.arange(len(fault_audio)) / (12 * RATE_HZ))
    fault_slice = slice(FAULT_START_S * RATE_HZ, FAULT_END_S * RATE_HZ)
    machine_audio[fault_slice] += 0.45 * synthetic.MACHINE_RMS * ramp * fault_audio
    audio = synthetic.simulate_two_microphones(machine_audio, _SNR_DB, 2)
    decay = np.exp(-np.arange(RATE_HZ) / (0.12 * RATE_HZ))[:, None]
    slam_audio = 0.25 * decay * np.random.default_rng(0).standard_normal((RATE_HZ, 2))
    audio[DOOR_SLAM_S * RATE_HZ : (DOOR_SLAM_S + 1) * RATE_HZ] += slam_audio
    soundfile.write(path, audio, RATE_HZ)
