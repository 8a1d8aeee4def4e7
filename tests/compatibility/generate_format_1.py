"""Writes format-1.tar.xz. It calls the API of release 0.1.0 (commit ae15d33), and runs only there.

Usage, with a checkout of that commit installed with the export extra:

    CHECKOUT/.venv/bin/python tests/compatibility/generate_format_1.py OUTPUT.tar.xz
"""

# ruff: noqa: I001 - import sorting cannot classify modules that exist only in that release.

import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path

import numpy as np
import soundfile
import torch

from edge_asd.audio import RATE_HZ
from edge_asd.audio.synthetic import MACHINE_RMS, Machine, fault, two_microphones
from edge_asd.config.load import load_config
from edge_asd.daemon.core import Daemon, Heard
from edge_asd.models.inputs import Input
from edge_asd.monitor.now import Now
from edge_asd.store.banks import BankStore
from edge_asd.store.evidence import find_clip
from edge_asd.store.history import History
from edge_asd_export.network import Network
from edge_asd_export.packaging import package

# Retention is at its maximum, so that nothing in the fixture expires.
CONFIG = """\
box: box
state_dir: state
machines: [{id: pump}]
alarm: {on_delay_s: 3, off_delay_s: 3, start_grace_s: 0}
scoring: {max_entries: 16}
storage: {evidence_before_s: 10, evidence_after_s: 2, evidence_max_days: 100000, history_days: 3660}
"""
# Coarse quantization makes the FLAC files small.
QUANTIZATION_STEP = 2.0**-6


class TinyNetwork(Network):
    window_s = 2.0
    inputs = (Input(name="mel", kind="frames", power=2, mels=32),)

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.projection = torch.nn.Linear(32, 16)

    def forward(self, mel):
        return self.projection((mel + 1e-10).log()).mean(1)


def generate_audio(duration_s, seed, fault_kind=None, gain=1.0):
    source = gain * Machine(3).sound(duration_s, seed)
    if fault_kind:
        source = source + MACHINE_RMS * fault(fault_kind, duration_s)
    audio = two_microphones(source, 10, seed)[:, :1]
    return (np.round(audio / QUANTIZATION_STEP) * QUANTIZATION_STEP).astype(np.float32)


def write_audio(name, audio):
    soundfile.write(name, audio, RATE_HZ, "PCM_24")
    return name


def run_command(*arguments):
    command = [sys.executable, "-m", "edge_asd", *arguments, "--config", "config.yaml", "--json"]
    output = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    return [json.loads(line) for line in output.splitlines()]


def run_daemon():
    """Raise and clear one event, and stop during a second, acknowledged one. Return the final status."""
    start_time, elapsed_s = float(int(time.time())), 0
    segments = [(12, 5, None), (10, 6, "leak"), (16, 7, None), (12, 8, "bearing")]
    audio = np.concatenate([generate_audio(*segment) for segment in segments])
    with Daemon(load_config(Path("config.yaml")), lambda: Now(start_time + elapsed_s, elapsed_s)) as daemon:
        daemon.load()
        for chunk in audio.reshape(-1, RATE_HZ, 1):
            elapsed_s += 1
            daemon.step([Heard(daemon.monitors["pump"], chunk, Now(start_time + elapsed_s, elapsed_s))])
        daemon.acknowledge("pump", None)
        return daemon.status()["machines"]["pump"], start_time + elapsed_s


def generate_fixtures():
    Path("config.yaml").write_text(CONFIG)
    run_command(
        "calibrate", "noise", write_audio("noise.wav", generate_audio(10, 1, gain=0)), "--name", "night"
    )
    run_command(
        "calibrate", "normal", write_audio("normal.wav", generate_audio(60, 2)), "--mode", "full load"
    )
    probe = write_audio("probe.flac", generate_audio(12, 3, "bearing"))
    run_command("calibrate", "fault", probe, "--name", "worn")
    status, end_time = run_daemon()
    history = History(Path("state"))
    run_command("mark", "fault", history.events()[0].id, "--name", "leak", "--note", "seal replaced")
    run_command("bank", "export", "bank.zip")
    package([TinyNetwork()], Path("model"), [generate_audio(2, seed) for seed in range(16)], name="tiny")
    store = BankStore(Path("state"), "pump")
    clips = {event.id: find_clip(Path("state"), event.id) for event in history.events()}
    expected = {
        "end_time": end_time,
        "alarm": status["alarm"],
        "bank_list": run_command("bank", "list")[0],
        "fit_summary": store.summary(store.current()),
        "events": run_command("events")[0],
        "health": [health.model_dump(mode="json") for health in history.health("pump")],
        "trend": history.trend("pump"),
        "clips": {event_id: [clip.start, clip.duration_s] for event_id, clip in clips.items()},
        "scores": run_command("score", probe),
        "exported_model_scores": run_command("score", probe, "--model", "model"),
    }
    Path("expected.json").write_text(json.dumps(expected))


if __name__ == "__main__":
    output_path = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        generate_fixtures()
        with tarfile.open(output_path, "w:xz") as archive:
            for name in "config.yaml", "expected.json", "probe.flac", "state", "bank.zip", "model":
                archive.add(name)
