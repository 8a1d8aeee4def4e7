"""`edge-asd demo --web`, reduced to the machine with the live fault."""

import subprocess

from tests.fixtures.broker import wait_until
from tests.fixtures.console import ConsoleClient, is_listening, start_process
from tests.fixtures.daemon import build_patched_command

PATCH = """
from edge_asd_calibration.demo import plant
plant.MACHINES = plant.MACHINES[:1]
from edge_asd_calibration.demo import plant_runner
plant_runner.FAULT_DELAY_S = 0
"""


def test_demo_prints_a_login_and_has_history_and_a_live_fault():
    options = {"program": build_patched_command(PATCH), "stdout": subprocess.PIPE, "text": True}
    with start_process("demo", "--web", **options) as (process, port):
        password = next(line for line in process.stdout if "name viewer" in line).split()[-1]
        client = ConsoleClient(f"http://127.0.0.1:{port}", "viewer", password)
        trend = client.get_json("/api/machines/pump-1/trend", since="2000-01-01T00:00:00Z", points=4000)
        assert trend["until"] - trend["scores"]["time"][0] > 28 * 86_400
        assert [repair["action"] for repair in trend["repairs"]] == ["adjusted"]
        wait_until(lambda: client.get_json("/api/machines/pump-1")["attention"] == "alarm")
    assert process.returncode == 0 and not is_listening(port)
