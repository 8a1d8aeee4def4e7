"""`check` and `run --input` beside a running daemon, on a broker whose ACL is by client id."""

import json
import shutil

import pytest

from edge_asd.audio import RATE_HZ
from tests.fixtures.broker import start_acl_broker
from tests.fixtures.daemon import write_audio


@pytest.fixture
def broker(tmp_path):
    with start_acl_broker(tmp_path, "pattern readwrite edge-asd/%c/#\n") as broker:
        yield broker


def test_check_and_replay_do_not_affect_the_running_daemon(
    daemon, broker, subscriber, sound_cards, normal_audio, faulty_audio, tmp_path
):
    def run_broker_checks():
        report = json.loads(daemon.run_command("check", "--seconds", 1, "--json", check=False).stdout)
        return [check for check in report["checks"] if check["subject"] == "broker"]

    mqtt = {"host": "127.0.0.1", "port": broker.acl_port, "client_id": "box"}
    daemon.write_config(mqtt=mqtt)
    sound_cards.add_card("vmic").play_audio(normal_audio, loop=True)
    daemon.start()
    subscriber.wait_for_payload("/health")
    assert [check["outcome"] for check in run_broker_checks()] == ["ok", "ok"]

    replay_state_dir = tmp_path / "replay"
    shutil.copytree(daemon.state_dir / "banks", replay_state_dir / "banks")
    audio_path = write_audio(tmp_path / "faulty.wav", faulty_audio[: 40 * RATE_HZ])
    replay_command = "run", "--state", replay_state_dir, "--input", audio_path
    assert "Add --publish" in daemon.run_command(*replay_command).stderr
    assert "(replay)" in daemon.run_command("events", "--state", replay_state_dir).stdout
    result = daemon.run_command(*replay_command, "--publish", check=False)
    assert result.returncode == 1 and "running live" in result.stderr

    daemon.write_config(mqtt=mqtt | {"keepalive_s": 20})  # The daemon is not reloaded.
    assert "were not tested" in run_broker_checks()[-1]["what"]
    assert [payload["online"] for payload in subscriber.get_payloads("/online")] == [True]
    assert not any(json.loads(message.payload)["replay"] for message in subscriber.messages)
