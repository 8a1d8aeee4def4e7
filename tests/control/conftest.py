import json
import shutil

import pytest

from edge_asd.config.schema import DEFAULT_MACHINE
from edge_asd.store.banks import BankStore
from tests.fixtures import pump
from tests.fixtures.broker import Broker
from tests.fixtures.daemon import write_audio
from tests.fixtures.recordings import parse_json_lines, run_edge_asd
from tests.fixtures.sound_cards import VirtualSoundCards


class StateCli:
    """Runs the command line in this process, on one state directory."""

    def __init__(self, directory, state_name="state"):
        self.directory, self.state_dir = directory, directory / state_name
        self.store = BankStore(self.state_dir, DEFAULT_MACHINE)

    def run(self, *arguments, status=0):
        return run_edge_asd(*arguments, "--state", self.state_dir, status=status)

    def run_json(self, *arguments, status=0):
        return json.loads(self.run(*arguments, "--json", status=status).stdout)

    def write_audio(self, name, audio):
        return write_audio(self.directory / name, audio)

    def write_config(self, **settings):
        """Return the options that select a config with `settings`."""
        (path := self.directory / "config.yaml").write_text(json.dumps(settings))
        return "--config", path

    def calibrate(self, kind, audio, *options, status=0):
        return self.run("calibrate", kind, self.write_audio("input.wav", audio), *options, status=status)

    def score_windows(self, audio, *options):
        return parse_json_lines(self.run("score", self.write_audio("scored.wav", audio), "--json", *options))

    def compute_scores(self, audio, *options):
        return [window["score"] for window in self.score_windows(audio, *options)]

    def read_bank_files(self):
        return {path: path.read_bytes() for path in self.state_dir.glob("banks/**/*") if path.is_file()}

    def with_state(self, state_name):
        return StateCli(self.directory, state_name)


@pytest.fixture(scope="session")
def calibrated_state_dir(tmp_path_factory):
    """Version 1 has the noise reference, and version 2 adds the normal audio."""
    return pump.calibrate_bank(tmp_path_factory.mktemp("calibrated"), 150)


@pytest.fixture
def empty_cli(tmp_path):
    """Its state directory does not exist yet."""
    return StateCli(tmp_path)


@pytest.fixture
def cli(empty_cli, calibrated_state_dir):
    """Its state directory is a copy of `calibrated_state_dir`."""
    shutil.copytree(calibrated_state_dir, empty_cli.state_dir)
    return empty_cli


@pytest.fixture
def sound_cards(tmp_path, monkeypatch):
    with VirtualSoundCards(tmp_path) as sound_cards:
        for name, value in sound_cards.env.items():
            monkeypatch.setenv(name, value)
        yield sound_cards


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path) as broker:
        yield broker
