"""Cards that accept only some channel counts or sample formats, through the real PortAudio and ALSA."""

import itertools

import numpy as np
import pytest

from edge_asd.capture.cards import describe_shared_microphones, group_by_device
from edge_asd.capture.stream import CaptureStream
from edge_asd.config.schema import MachineConfig
from tests.fixtures.sound_cards import build_restricted_card_plugin


@pytest.fixture(scope="module")
def plugin_path(tmp_path_factory):
    return build_restricted_card_plugin(tmp_path_factory.mktemp("plugin"))


@pytest.fixture(autouse=True)
def use_virtual_cards(sound_cards, monkeypatch):
    monkeypatch.setenv("ALSA_CONFIG_PATH", sound_cards.env["ALSA_CONFIG_PATH"])


def assert_captures_channels(device, channels):
    with CaptureStream(device, channels) as stream:
        _, block = itertools.islice(stream.read_blocks(), 2)  # The first has the resampler's step response.
    np.testing.assert_allclose(block, np.broadcast_to((np.array(channels) + 1) / 16, block.shape), atol=1e-4)
    return stream.header


@pytest.mark.parametrize(
    ("accepted_counts", "channels", "expected_count"),
    [([2, 8], [0, 2], 8), ([2, 4, 8], [2], 4), ([2, 4, 8], [4, 5], 8), ([1, 4], [0, 1], 4), ([1], [0], 1)],
)
def test_card_opens_with_next_accepted_channel_count(
    sound_cards, plugin_path, accepted_counts, channels, expected_count
):
    sound_cards.add_restricted_card("desk", plugin_path, accepted_counts, "S32_LE")
    assert assert_captures_channels("desk", channels)["channels"] == expected_count


@pytest.mark.parametrize(("accepted_counts", "channels"), [([2], [0, 1]), ([2, 8], [1, 4]), ([1, 4], [0, 1])])
def test_card_with_only_s24_le_is_read_at_its_level_and_rate(
    sound_cards, plugin_path, accepted_counts, channels
):
    sound_cards.add_restricted_card("desk", plugin_path, accepted_counts, "S24_LE")
    assert assert_captures_channels("desk", channels)["rate_hz"] == 48_000


def test_configured_plughw_device_is_opened_by_that_name(sound_cards, plugin_path):
    sound_cards.add_restricted_card("desk", plugin_path, [2], "S24_LE")
    sound_cards.add_plughw_alias("desk")
    assert assert_captures_channels("plughw:USB,0", [0, 1])["rate_hz"] == 48_000


def test_hw_and_plughw_of_one_card_share_a_stream_and_a_repeated_close_channel_is_named():
    machines = [
        MachineConfig(id="pump", device="hw:USB"),
        MachineConfig(id="fan", device="plughw:CARD=USB,DEV=0"),
        MachineConfig(id="press", device="hw:USB", close_channel=2, far_channel=0),
        MachineConfig(id="saw", device="hw:USB,1"),
    ]
    assert group_by_device(machines) == {"plughw:CARD=USB": machines[:3], "hw:CARD=USB,DEV=1": machines[3:]}
    (warning,) = describe_shared_microphones(machines)
    assert warning.startswith("pump and fan both have device plughw:CARD=USB and close_channel 0")
