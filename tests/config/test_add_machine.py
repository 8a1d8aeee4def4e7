"""`init --add`, and the card that `init` selects."""

from pathlib import Path

import pytest
from click.testing import CliRunner

from edge_asd.capture.process import Device
from edge_asd.config.edit import append_machine
from edge_asd.config.load import load_config, parse_config
from edge_asd_calibration.commands import init

SHIPPED_CONFIG = (Path(__file__).parents[2] / "config.yaml").read_text()
NEW_MACHINE = {"id": "007", "display_name": 'Lüfter: "north" # 2', "close_channel": 2}
JETSON_DEVICES = [
    Device(f"hw:CARD=APE,DEV={index}", f"NVIDIA Jetson Orin Nano APE: - (hw:1,{index})", 16, 44_100)
    for index in range(1, 20)
] + [Device("default", "default", 128, 44_100)]
USB_DEVICE = Device("hw:CARD=U192k", "UMC404HD 192k: USB Audio (hw:2,0)", 4, 48_000)


@pytest.fixture
def run_init(tmp_path, monkeypatch):
    """Hardware cards cannot be virtual, so their list is replaced."""

    def invoke_command(devices, *options, status=0):
        monkeypatch.setattr(init, "list_devices", devices.copy)
        result = CliRunner().invoke(init.init_config, ["--config", str(tmp_path / "config.yaml"), *options])
        assert result.exit_code == status, result.output
        return result.output

    return invoke_command


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    "text",
    [
        SHIPPED_CONFIG,
        SHIPPED_CONFIG.replace("\n", "\r\n"),
        "",
        "# Only a comment",
        "{}",
        '{"machines": [{"id": "pump"}], "box": "b"}',
        '{"box": "b"}',
        "machines: [{id: pump}, ]  # größer\nbox: b",
        "machines:\n- id: pump",
        "machines:\n  # first-item\n  -   id: pump\n\n\n# The end\n",
        "machines:\n  -\n    # close-by\n    id: pump\nbox: b\n",
        "---\nbox: b\nalarm: {shadow: true}\n...\n",
        "machines:  # none yet\nbox: b\n",
        "  box: b\n  machines:\n  - id: pump\n  backend: cpu\n",
        "machines:\n  - &a {id: pump, far_channel: 1}\n  - {<<: *a, id: fan}\nbox: b\n",
    ],
    ids=lambda text: ascii(text[:24]),
)
def test_machine_is_added_by_insertion_only(text, encoding):
    old_content = text.encode(encoding)
    new_content = append_machine(old_content, NEW_MACHINE)
    *old_machines, added = parse_config(new_content).machines
    assert [machine.model_dump() for machine in old_machines] == [
        machine.model_dump() for machine in parse_config(old_content).machines
    ]
    assert added.model_dump(include=set(NEW_MACHINE)) == NEW_MACHINE
    remaining = iter(new_content.decode(encoding))
    assert all(character in remaining for character in text)


def test_comments_stay_with_their_machine_and_section():
    first, section = "machines:\n  - id: pump\n    # far_channel: 1\n", "\n# The broker\nmqtt:\n"
    actual = append_machine((first + section).encode(), {"id": "fan"}).decode()
    assert actual == first + '  - id: "fan"\n' + section


def test_init_skips_the_internal_inputs_of_a_jetson(run_init, tmp_path):
    run_init([*JETSON_DEVICES, USB_DEVICE])
    assert load_config(tmp_path / "config.yaml").machines[0].device == USB_DEVICE.name
    assert "No free sound card" in run_init(JETSON_DEVICES, "--force")
    assert load_config(tmp_path / "config.yaml").machines[0].device is None


def test_add_takes_unused_channels_and_keeps_the_file(run_init, tmp_path):
    path, target = tmp_path / "config.yaml", tmp_path / "target.yaml"
    run_init([USB_DEVICE], "--machine", "pump", "--broker", "plant.example")
    path.rename(target).chmod(0o600)
    path.symlink_to(target)
    old_text = path.read_text()
    for options in ("--machine", "pump"), ("--broker", "other"), ("--force",), ("--location", "a\nb"):
        run_init([USB_DEVICE], "--add", *options, status=2)
    assert "Pass --device; the config has: hw:CARD=U192k" in run_init([], "--add", status=2)
    assert path.read_text() == old_text

    run_init([USB_DEVICE], "--add", "--display-name", "Fan 2", "--location", "Roof")
    config = load_config(path)
    assert [(machine.id, machine.channels) for machine in config.machines] == [
        ("pump", (0, 1)),
        ("machine-2", (2, 3)),
    ]
    assert (config.machines[1].display_name, config.machines[1].location) == ("Fan 2", "Roof")
    assert path.is_symlink() and target.stat().st_mode & 0o777 == 0o600
    assert (tmp_path / "config.yaml.bak").read_text() == old_text
