import shutil
from types import SimpleNamespace

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner

from edge_asd.audio import RATE_HZ, synthetic
from edge_asd.cli import main
from edge_asd.config.schema import Config
from edge_asd.control.transfer import calibrate_files


@pytest.fixture(scope="session")
def cli():
    """A function that runs `edge-asd` in-process. An unhandled exception fails the test."""

    def run_cli(*arguments, status=0):
        result = CliRunner().invoke(
            main, list(map(str, arguments)), env={"EDGE_ASD_CONFIG": None}, catch_exceptions=False
        )
        assert result.exit_code == status, result.output
        return result

    return run_cli


@pytest.fixture(scope="session")
def site(tmp_path_factory):
    """A calibrated two-microphone machine. Its 50 s fault recording is anomalous from 15 s onwards."""
    directory, machine = tmp_path_factory.mktemp("site"), synthetic.Machine(3)
    fault_audio = machine.generate_audio(50, 3)
    fault_audio[15 * RATE_HZ :] += synthetic.MACHINE_RMS * synthetic.generate_fault("bearing", 35)
    signals = {
        "calibration": machine.generate_audio(120, 1),
        "normal": machine.generate_audio(30, 2),
        "fault": fault_audio,
    }
    site = SimpleNamespace(state=directory / "state", audio={})
    for seed, (name, signal) in enumerate(signals.items()):
        site.audio[name] = synthetic.simulate_two_microphones(signal, seed=seed)
        setattr(site, name, directory / f"{name}.wav")
        soundfile.write(directory / f"{name}.wav", site.audio[name], RATE_HZ, "FLOAT")
    calibrate_files(Config(state_dir=site.state), [site.calibration])
    return site


@pytest.fixture(scope="session")
def dataset_factory(tmp_path_factory):
    """A function that writes clips at relative paths. A path that contains "anomaly" gets a fault."""
    cache_directory, machine = tmp_path_factory.mktemp("clips"), synthetic.Machine(3)

    def get_clip_path(seed, has_fault, channel_count):
        path = cache_directory / f"{seed}-{has_fault}-{channel_count}.wav"
        if not path.exists():
            duration_s = (6, 10, 12)[seed % 3]
            signal = machine.generate_audio(duration_s, seed)
            fault_gain = np.float32(has_fault * synthetic.MACHINE_RMS)
            signal += fault_gain * synthetic.generate_fault("bearing", duration_s)
            audio = synthetic.simulate_two_microphones(signal, seed=seed)
            soundfile.write(path, audio[:, :channel_count], RATE_HZ)
        return path

    def write_dataset(root, relative_paths, channel_count=1):
        for seed, relative_path in enumerate(relative_paths):
            (root / relative_path).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(get_clip_path(seed, "anomaly" in relative_path, channel_count), root / relative_path)
        return root

    return write_dataset
