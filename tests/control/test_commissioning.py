"""`init` and `check`, with virtual sound cards."""

import json
import os
import pty
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from edge_asd.config.load import load_config
from tests.fixtures.broker import find_free_port
from tests.fixtures.daemon import EDGE_ASD_COMMAND
from tests.fixtures.pump import generate_running
from tests.fixtures.recordings import run_edge_asd


def run_check(directory, status, *options, **settings):
    (config_path := directory / "config.yaml").write_text(json.dumps(settings))
    report = json.loads(
        run_edge_asd("check", "--config", config_path, "--json", *options, status=status).stdout
    )
    assert report["ok"] == (status == 0)
    assert all(check["remedy"] for check in report["checks"] if check["outcome"] != "ok")
    return report["checks"]


def get_messages(checks, outcome):
    """Map every subject to its first message with `outcome`."""
    return {check["subject"]: check["what"] for check in reversed(checks) if check["outcome"] == outcome}


def run_in_terminal(*arguments, keyboard_input=""):
    master_fd, slave_fd = pty.openpty()
    os.write(master_fd, keyboard_input.encode())
    env = os.environ | {"TERM": "xterm", "COLUMNS": "100"}
    process = subprocess.Popen(
        [*EDGE_ASD_COMMAND, *arguments], stdin=slave_fd, stdout=slave_fd, stderr=slave_fd, env=env
    )
    os.close(slave_fd)
    output = b""
    with os.fdopen(master_fd, "rb", buffering=0) as terminal, pytest.raises(OSError):  # EIO marks the end.
        while True:
            output += terminal.read(4096)
    assert process.wait() == 0, output
    return output.decode()


def test_interactive_init_check_and_calibrate(tmp_path, sound_cards, broker, monkeypatch):
    sound_cards.add_card("other")
    sound_cards.add_card("vmic").play_audio(generate_running(90), 15)
    monkeypatch.chdir(tmp_path)
    output = run_in_terminal("init", keyboard_input=f"2\n007\nFeed pump\n\n\n\n127.0.0.1:{broker.port}\n\n")
    assert "other" in output and "edge-asd check --config config.yaml" in output
    (machine,) = load_config(tmp_path / "config.yaml").machines
    assert (machine.id, machine.device, machine.channels) == ("007", "vmic", (0, 1))
    assert (machine.display_name, machine.location) == ("Feed pump", None)

    monkeypatch.setenv("EDGE_ASD_CONFIG", "config.yaml")
    output = run_in_terminal("check")
    assert "007  close ####" in output and "Connected to the broker" in output
    assert "not calibrated yet" in output
    output = run_in_terminal("calibrate", "normal", "--minutes", "1")
    assert "of 1:00  close -" in output and "bank version 1" in output


@pytest.mark.parametrize("machine_id", ["no", "007", 'a "b": ü {c}', "null"])
def test_init_writes_option_values_verbatim(tmp_path, sound_cards, machine_id):
    path = tmp_path / "etc" / "box.yaml"
    options = ("--device", "hw:CARD=USB", "--broker", "[::1]:8883", "--close-channel", 2, "--far-channel", 0)
    assert json.loads(
        run_edge_asd("init", "--config", path, "--machine", machine_id, *options, "--json").stdout
    )
    config = load_config(path)
    assert (config.machines[0].id, config.machines[0].channels) == (machine_id, (2, 0))
    assert config.mqtt.address == ("::1", 8883) and config.state_dir == path.parent / "state"


def test_init_overwrites_only_an_empty_config_without_force(tmp_path, sound_cards):
    shutil.copy(Path(__file__).parents[2] / "config.yaml", path := tmp_path / "config.yaml")
    assert "No free sound card" in run_edge_asd("init", "--config", path, "--machine", "fan").stdout
    config_text = path.read_text()
    assert "--force" in run_edge_asd("init", "--config", path, status=1).stderr
    for invalid_option in (
        ("--machine", "a/b"),
        ("--device", "hw:1"),
        ("--broker", "mqtt://plant"),
        ("--far-channel", "x"),
    ):
        run_edge_asd("init", "--config", path, "--force", *invalid_option, status=2)
    assert path.read_text() == config_text
    run_edge_asd("init", "--config", path, "--force")
    assert (tmp_path / "config.yaml.bak").read_text() == config_text


def test_interactive_init_adds_a_machine_to_an_existing_config(tmp_path, sound_cards):
    sound_cards.add_card("vmic")
    (path := tmp_path / "box.yaml").write_text("machines:\n- {id: pump, device: vmic, far_channel: 1}\n")
    run_in_terminal("init", "--config", path, keyboard_input="\n\nfan\n\nHall 2\n\n\n")
    pump, fan = load_config(path).machines
    assert (pump.channels, fan.id, fan.location, fan.channels) == ((0, 1), "fan", "Hall 2", (2, 3))


def test_shared_close_microphone_is_named_by_init_validate_and_check(tmp_path, sound_cards):
    sound_cards.add_card("vmic").play_audio(generate_running(12), loop=True)
    (path := tmp_path / "config.yaml").write_text("machines: [{id: pump, device: vmic}]")
    expected = "pump and fan both have device vmic and close_channel 0"
    assert (
        expected
        in run_edge_asd("init", "--config", path, "--add", "--machine", "fan", "--close-channel", 0).stderr
    )
    assert expected in run_edge_asd("run", "--validate", "--config", path).stderr
    assert expected in run_edge_asd("check", "--config", path, "--seconds", 1).stdout


def test_check_reports_every_microphone_fault(tmp_path, sound_cards):
    close, far = generate_running(12).T
    channel_pairs = {
        "valid": (close, far),
        "silent": (0 * close, far),
        "constant": (close, 0 * far + 0.2),
        "clipping": (np.clip(40 * close, -1, 1), far),
        "copy": (close, close / 2),
        "swapped": (far, close),
        "low_level": (close / 300, far / 6),
    }
    card = sound_cards.add_card("desk", channels=2 * len(channel_pairs))
    card.play_audio(
        np.column_stack([channel for pair in channel_pairs.values() for channel in pair]), loop=True
    )
    machines = [
        {"id": machine_id, "device": "desk", "close_channel": 2 * index, "far_channel": 2 * index + 1}
        for index, machine_id in enumerate(channel_pairs)
    ]
    checks = run_check(
        tmp_path, 1, "--seconds", 3, machines=[*machines, {"id": "unplugged", "device": "gone"}]
    )
    failures = get_messages(checks, "failed")
    expected = {
        "silent": "the close microphone (channel 2) is silent",
        "constant": "the far microphone (channel 5) gives a constant",
        "clipping": "(channel 6) is clipping",
        "copy": "(channel 9) is a copy",
        "swapped": "swapped",
        "low_level": "swapped",
        "unplugged": "absent",
    }
    assert failures.keys() == expected.keys()
    assert all(expected[machine_id] in message for machine_id, message in failures.items())
    assert "dBFS" in get_messages(checks, "warning")["low_level"]
    assert not (tmp_path / "state").exists()


def test_check_uses_the_bank_to_distinguish_swapped_channels_from_unequal_gains(empty_cli, sound_cards):
    gains, card = np.float32([0.2, 4]), sound_cards.add_card("vmic")
    empty_cli.calibrate("normal", gains * generate_running(90, seed=0))
    card.play_audio(gains * generate_running(12), loop=True)
    checks = run_check(empty_cli.directory, 0, machines=[{"device": "vmic", "far_channel": 1}])
    assert not get_messages(checks, "failed")
    checks = run_check(
        empty_cli.directory, 1, machines=[{"device": "vmic", "close_channel": 1, "far_channel": 0}]
    )
    assert "swapped since the calibration" in get_messages(checks, "failed")["machine"]


def test_check_continues_after_a_missing_model_and_an_unreachable_broker(tmp_path, sound_cards):
    sound_cards.add_card("vmic").play_audio(generate_running(12), loop=True)
    mqtt = {"host": "127.0.0.1", "port": find_free_port()}
    checks = run_check(tmp_path, 1, "--seconds", 2, machines=[{"device": "vmic"}], model="none", mqtt=mqtt)
    assert get_messages(checks, "failed").keys() == {"model", "broker"}
    assert "dBFS" in get_messages(checks, "ok")["machine"]
