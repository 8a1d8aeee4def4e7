"""`edge-asd watch` and FleetMonitor, tested with simulated boxes on Mosquitto."""

import json
import os
import pty
import signal
import subprocess
import sys
import threading
from collections import Counter
from contextlib import suppress

from click.testing import CliRunner

from edge_asd.cli import main
from edge_asd.config.schema import MqttConfig
from edge_asd.publish.fleet import FleetMonitor
from tests.fixtures.broker import Broker, find_free_port, wait_until
from tests.fixtures.fleet import SimulatedFleet
from tests.fixtures.payloads import make_alarm, make_health


def run_watch(port, *options):
    return CliRunner().invoke(main, ["watch", "--host", "127.0.0.1", "--port", str(port), *options])


def test_1000_machines_are_sorted_by_severity(tmp_path):
    with Broker(tmp_path, "max_queued_messages 1000") as broker:  # Mosquitto's default.
        fleet = SimulatedFleet(broker.port, 1000)
        rows = json.loads(run_watch(broker.port, "--json").stdout)
        assert Counter(row["condition"] for row in rows) == {
            "alarm": 1,
            "offline": 10,
            "unhealthy": 1,
            "ok": 988,
        }
        assert (rows[0]["box"], rows[0]["machine"], rows[0]["alarm"]["active"]) == ("box2", "m3", True)
        with FleetMonitor(MqttConfig(host="127.0.0.1", port=broker.port)) as monitor:
            monitor.receive_messages(0)
            fleet.publish_scores(0.5)
            wait_until(
                lambda: (
                    monitor.receive_messages(0.1)
                    or sum(row.score == 0.5 for row in monitor.get_rows()) == 990
                )
            )


def test_retained_state_of_1000_boxes_is_received_completely(tmp_path):
    with Broker(tmp_path, "max_queued_messages 1000\nset_tcp_nodelay false") as broker:
        SimulatedFleet(broker.port, 1000, machines_per_box=1)
        with FleetMonitor(MqttConfig(host="127.0.0.1", port=broker.port)) as monitor:
            monitor.receive_messages(0)
            assert Counter(row.condition for row in monitor.get_rows()) == {"offline": 1, "ok": 999}


def test_invalid_payloads_and_escape_sequences_are_sanitized(broker):
    fleet = SimulatedFleet(broker.port, 10)
    fleet.publish_payload(0, make_health("failure", "m0", reason="[red]a\x1b]0;title\x07\nb"))
    fleet.wait_for_broker()
    broker.publish("edge-asd/box0/m1/health", b"\xff", retain=True)
    broker.publish("edge-asd/box0/m1/alarm", make_alarm(True).model_dump() | {"since": 1e300}, retain=True)
    broker.publish("edge-asd/other/online", b"true", retain=True)
    totals, _, first, second, *rest = run_watch(broker.port).stdout.splitlines()
    assert totals == "Boxes: 1, machines: 10 (2 unhealthy, 8 ok)"
    assert first.endswith("[red]a ]0;title  b") and "no health" in second and len(rest) == 8


def test_missing_broker_is_reported_as_an_error():
    assert "Give --host" in CliRunner().invoke(main, ["watch"]).stderr
    result = run_watch(find_free_port())
    assert result.exit_code == 1 and "Connection refused" in result.stderr


def test_live_table_tracks_changes_and_broker_outages(broker):
    fleet, (master_fd, slave_fd), output = SimulatedFleet(broker.port, 1000), pty.openpty(), bytearray()

    def read_output():
        with suppress(OSError):
            while chunk := os.read(master_fd, 65536):
                output.extend(chunk)

    def wait_for_output(text):
        wait_until(lambda: text in output)
        output.clear()

    command = [sys.executable, "-m", "edge_asd", "watch", "--host", "127.0.0.1", "--port", str(broker.port)]
    terminal_env = {"TERM": "xterm", "LINES": "24", "COLUMNS": "100"}
    with subprocess.Popen(command, stdout=slave_fd, env=os.environ | terminal_env) as process:
        os.close(slave_fd)
        threading.Thread(target=read_output, daemon=True).start()
        try:
            wait_for_output(b"and 979 more")
            fleet.publish_payload(99, make_alarm(True, "m9", test=True))
            wait_for_output(b"test alarm")
            broker.stop()
            wait_for_output(b"Trying again")
            broker.start()
            wait_for_output(b"2 alarm")
            process.send_signal(signal.SIGINT)
            assert process.wait(60) == 0
        finally:
            process.kill()
    os.close(master_fd)
