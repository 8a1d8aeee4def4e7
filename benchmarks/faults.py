"""Scores of the gear recordings, and of synthetic faults at decreasing levels.

    python -m benchmarks.faults DATA

The bank is fitted to the gear's ten minutes of calibration. Each fault is mixed into a minute of its later
normal audio, at levels relative to that audio. For two microphones the mixture is played in a simulated room
with real noise 5 dB below the machine, so both microphones record the fault. Each value is the highest score
that is sustained for the on-delay; 1 or more raises an alarm.
"""

import sys
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from benchmarks.accuracy import simulate_noisy_room
from edge_asd.audio import RATE_HZ, files, synthetic
from edge_asd.detector import Detector
from edge_asd.models.loader import load_model
from edge_asd.scoring.fitting.bank import fit_bank
from edge_asd.scoring.references import Reference

LEVELS_DB, ALARM_WINDOW_COUNT, MINUTE_SAMPLES = (0, -10, -20), 16, 60 * RATE_HZ


def main(data_directory):
    model, noises = load_model(), sorted((data_directory / "noise").iterdir())
    room = np.load(data_directory / "rooms.npz")["responses"][0]
    calibration, normal, fault = (
        files.read(data_directory / f"stream/gear_{name}.flac")[:, 0]
        for name in ("calibration", "normal", "fault")
    )

    def apply_room(audio, seed):
        rng, segments = np.random.default_rng(seed), audio.reshape(-1, 10 * RATE_HZ)
        return np.concatenate(
            [simulate_noisy_room(segment, room, noises, rng, 5) for segment in segments]
        ).astype(np.float32)

    cases = {
        "Normal, 5 minutes": (normal[: 5 * MINUTE_SAMPLES], (1, 1)),
        "The real fault": (fault[:MINUTE_SAMPLES], (1, 1)),
    }
    cases["Normal, both microphones 1.5 dB up"] = normal[: 5 * MINUTE_SAMPLES], (1.19, 1.19)
    cases["Normal, close 1.5 dB up and far 1.5 dB down"] = normal[: 5 * MINUTE_SAMPLES], (1.19, 0.84)
    for kind in synthetic.FAULTS:
        for level_db in LEVELS_DB:
            fault_audio = normal.std() * 10 ** (level_db / 20) * synthetic.generate_fault(kind, 60)
            cases[f"{kind.capitalize()}, {level_db} dB"] = normal[:MINUTE_SAMPLES] + fault_audio, (1, 1)
    clean_bank, noisy_bank = (
        fit_bank(model, [Reference("", lambda audio=audio: [audio])])
        for audio in (calibration[:, None], apply_room(calibration, 0))
    )

    def format_sustained_score(bank, audio, channels):
        scores = [
            window.score for window in Detector(model, bank, channels).push_block(audio.astype(np.float32))
        ]
        return f"{sliding_window_view(scores, ALARM_WINDOW_COUNT).min(axis=1).max():.1f}"

    print("| Audio | As recorded | In noise, close only | In noise, two microphones |\n|---|---|---|---|")
    for name, (audio, gains) in cases.items():
        room_audio = apply_room(audio, 1) * gains
        row = (
            format_sustained_score(clean_bank, audio[:, None] * gains[0], 1),
            format_sustained_score(noisy_bank, room_audio, 1),
            format_sustained_score(noisy_bank, room_audio, 2),
        )
        print(f"| {name} | {' | '.join(row)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
