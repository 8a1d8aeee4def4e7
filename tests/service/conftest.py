import pytest

from tests.fixtures import pump
from tests.fixtures.broker import Broker
from tests.fixtures.daemon import DaemonProcess
from tests.fixtures.sound_cards import VirtualSoundCards


@pytest.fixture(scope="session")
def calibrated_state_dir(tmp_path_factory):
    return pump.calibrate_bank(tmp_path_factory.mktemp("calibrated"))


@pytest.fixture(scope="session")
def normal_audio():
    return pump.generate_running()


@pytest.fixture(scope="session")
def faulty_audio():
    return pump.generate_faulty()


@pytest.fixture
def broker(tmp_path):
    with Broker(tmp_path) as broker:
        yield broker


@pytest.fixture
def subscriber(broker):
    return broker.subscribe()


@pytest.fixture
def sound_cards(tmp_path):
    with VirtualSoundCards(tmp_path) as sound_cards:
        yield sound_cards


@pytest.fixture
def daemon(tmp_path, calibrated_state_dir, broker, subscriber, sound_cards):
    """A daemon, not yet started, with a broker and the calibrated machine "pump" on the card "vmic"."""
    machines = [{"id": "pump", "device": "vmic", "far_channel": 1}]
    mqtt = {"host": "127.0.0.1", "port": broker.port, "allow_commands": True}
    with DaemonProcess(tmp_path, sound_cards.env, machines=machines, mqtt=mqtt) as daemon:
        daemon.copy_bank(calibrated_state_dir, "pump")
        yield daemon
