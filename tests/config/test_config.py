import re
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from edge_asd.config.load import iter_key_paths, load_config, parse_config
from edge_asd.errors import ConfigError

EXAMPLE_CONFIG = (Path(__file__).parents[2] / "config.yaml").read_text()


@pytest.fixture
def config_loader(tmp_path):
    def load_text(text, **overrides):
        (tmp_path / "c.yaml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_config(tmp_path / "c.yaml", **overrides)

    return load_text


def uncomment_keys(text):
    return re.sub(r"(?m)^( *)# ( *\w+:( |$))", r"\1\2", text)


def iter_document_keys(value, parent=()):
    for item in value if isinstance(value, list) else [value]:
        for key, child in item.items() if isinstance(item, dict) else ():
            yield (*parent, key)
            yield from iter_document_keys(child, (*parent, key))


def test_example_contains_every_key():
    expected = {path for path in iter_key_paths() if path[:2] != ("machines", "alarm")}
    assert expected - set(iter_document_keys(yaml.safe_load(uncomment_keys(EXAMPLE_CONFIG)))) == set()


def test_example_is_valid_with_every_key_uncommented(config_loader):
    assert config_loader(uncomment_keys(EXAMPLE_CONFIG)).machines[0].channels == (0, 1)


def test_example_values_equal_the_defaults(config_loader):
    default_lines = [line for line in EXAMPLE_CONFIG.splitlines() if "# example" not in line]
    top_level = "\n".join(line for line in default_lines if not re.match(r" *#   \w+:", line))
    assert (
        config_loader(uncomment_keys(top_level)).model_dump()
        == config_loader(EXAMPLE_CONFIG).model_dump()
        == config_loader("").model_dump()
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_windows_encodings_and_line_endings_are_accepted(config_loader, encoding):
    text = uncomment_keys(EXAMPLE_CONFIG).replace("id: machine", "id: Lüfter")
    assert config_loader(text.replace("\n", "\r\n").encode(encoding)) == config_loader(text)


def test_no_break_spaces_are_treated_as_spaces(config_loader):
    assert config_loader(uncomment_keys(EXAMPLE_CONFIG).replace(" ", "\xa0")) == config_loader(
        uncomment_keys(EXAMPLE_CONFIG)
    )


@pytest.mark.parametrize(
    "literal", ["007", "no", "ON", "1.10", "1e3", "12:30", "2024-01-02", "null", "<b> 泵"]
)
def test_id_is_not_type_converted(config_loader, literal):
    config = config_loader(f"box: {literal}\nmachines:\n  - id: {literal}\n", machine=literal)
    assert (config.box, config.get_single_machine().id) == (literal, literal)


def test_leading_zero_is_not_octal(config_loader):
    assert config_loader("alarm: {on_delay_s: 030}\nmachines: [{close_channel: 010}]").machines[
        0
    ].channels == (10,)


def test_machine_inherits_unset_alarm_keys(config_loader):
    config = config_loader(
        "alarm: {shadow: yes, on_delay_s: 20}\nmachines: [{id: a, alarm: {shadow: no}}, {id: b}]"
    )
    assert [(machine.alarm.shadow, machine.alarm.on_delay_s) for machine in config.machines] == [
        (False, 20),
        (True, 20),
    ]
    assert config_loader("alarm: {shadow: true}").get_single_machine().alarm.shadow


def test_anchors_share_keys_between_machines(config_loader):
    config = config_loader("machines:\n- &a {id: a, device: usb}\n- {<<: *a, id: b, close_channel: 1}")
    assert [(machine.id, machine.device) for machine in config.machines] == [("a", "usb"), ("b", "usb")]


def test_paths_are_relative_to_the_file_and_options_to_the_working_directory(config_loader, tmp_path):
    config = config_loader("state_dir: s\nmodel: ~/m\nmqtt: {host: h, ca_file: ca.pem}")
    assert (config.state_dir, config.model) == (tmp_path / "s", Path.home() / "m")
    assert config.mqtt.ca_file == tmp_path / "ca.pem"
    assert config_loader("state_dir: s", state_dir=Path("t")).state_dir == Path("t")


def test_machine_option_selects_one_machine(config_loader):
    assert load_config(machine="fan").get_single_machine().id == "fan"
    two_machines = "machines: [{id: a}, {id: b}]"
    assert config_loader(two_machines, machine="b").get_single_machine().id == "b"
    with pytest.raises(ConfigError, match="--machine"):
        config_loader(two_machines).get_single_machine()
    with pytest.raises(ConfigError, match="It has: a, b"):
        config_loader(two_machines, machine="c")
    with pytest.raises(ConfigError, match="reserve '/'"):
        load_config(machine="../a")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("mqtt:\n  hots: a", r"line 2: unknown key mqtt\.hots\. Did you mean host\?$"),
        ("mqt:", "Did you mean mqtt"),
        ("MQTT: {host: a}", "Did you mean mqtt"),
        ("alarm: {on_delay: 3}", "Did you mean on_delay_s"),
        ("mqtt:\nkeepalive_s: 3", "belongs under mqtt"),
        ("alarm: {zzz: 3}", "The keys here are false_alarms_per_week, "),
        ("mqtt: {host:a}", "space after the colon"),
        ("box: a\n\nbox: b", "line 3: 'box' is already set on line 1"),
        ("machines:\n- id: a\n  id: b", "line 3: 'id' is already set on line 2"),
        ("machines:\n- id: a\n- id: a", "two machines have the id 'a'"),
        ("machines:\n- id: a\n- id: hall/b", r"line 3: machines\[1\]\.id is 'hall/b'.*try 'hall-b'"),
        ("box: a+b", "reserve '\\+'"),
        ('box: "#1"', "reserve '#'"),
        ('box: "a\\0"', "non-printable"),
        ("box: ..", "start with a dot"),
        ("machines:\n- id:", r"machines\[0\]\.id has no value"),
        ("machines:\n  id: a", "expected a list"),
        ("machines: []", "at least one machine"),
        ("machines: [{device: 2}]", "edge-asd devices"),
        ("machines: [{device: 'plughw:1,0'}]", "number changes between boots"),
        ("machines: [{far_channel: 0}]", "same as close_channel"),
        ("alarm: {on_delay_s: 15s}", r"alarm\.on_delay_s is '15s': expected a number"),
        ("alarm:\n  warning_score: 0,8", "without a unit or a comma"),
        ("alarm: {on_delay_s: nan}", "finite"),
        ("alarm: {on_delay_s: -1}", "greater than or equal to 0"),
        ("backend: gpu", "'auto', 'cpu', 'cuda' or 'tensorrt'"),
        ("mqtt:\n\thost: a", "line 2: .*use spaces"),
        ("mqtt:\n  host: a\n port: 1", "line 3: .*indentation"),
        ('box: "a\nbackend: cpu', "line 1: .*close every quote"),
        ("- a", "expected keys"),
        ("```yaml\nbox: a\n```", "line 1: backticks"),
        ("box: a\nmachines:\n- id: \u201cpump\u201d", "line 3: curly quotes"),
        ("box: !!python/object/apply:os.getcwd []", "line 1"),
        ("box: Lüfter".encode("cp1252"), "Save the file as UTF-8"),
        pytest.param("a: " + "[" * 900, "not plain YAML", id="nested"),
        pytest.param("#" * 2**21, "over 1 MB", id="huge"),
    ],
)
def test_invalid_config_error_message(config_loader, text, message):
    with pytest.raises(ConfigError, match=message):
        config_loader(text)


@pytest.mark.parametrize(
    "text",
    [
        "mqtt: {host: a, password: hunter2}",
        "mqtt: {host: a, password:hunter2}",
        "mqtt: mqtt://me:hunter2@a",
        "mqtt: {host: 'mqtt://me:hunter2@a'}",
    ],
)
def test_error_message_omits_passwords(config_loader, text):
    with pytest.raises(ConfigError) as error:
        config_loader(text)
    assert "hunter2" not in str(error.value)


def test_error_without_a_path_has_no_location():
    with pytest.raises(ConfigError, match=r"^unknown key mqt\."):
        parse_config(b"mqt:")


def test_daemon_requires_a_broker_for_a_running_tag(config_loader):
    machines = "machines: [{running: {topic: plc/running}}]"
    assert config_loader(machines + "\nmqtt: {host: h}").validate_for_daemon().mqtt.host == "h"
    with pytest.raises(ConfigError, match=r"set mqtt\.host"):
        config_loader(machines).validate_for_daemon()


@given(st.data())
def test_random_edit_loads_or_raises_config_error(tmp_path_factory, data):
    path = tmp_path_factory.mktemp("edit") / "c.yaml"
    text = re.sub(r" +# .*", "", uncomment_keys(EXAMPLE_CONFIG))
    index = data.draw(st.integers(0, len(text)))
    inserted = data.draw(st.text(" \n\t:-[]{}&*!|>'\"%@`,a0", max_size=3))
    path.write_text(text[:index] + inserted + text[index + data.draw(st.integers(0, 12)) :])
    with suppress(ConfigError):
        assert load_config(path).machines
