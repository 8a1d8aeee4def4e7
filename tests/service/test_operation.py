"""Operating a live daemon: the PLC's running tag, shadow mode, and online calibration."""

import json

import onnx

from tests.fixtures import pump
from tests.fixtures.broker import wait_until


def test_running_tag_sets_off_state_and_unexpected_stop_raises_alarm(
    daemon, sound_cards, broker, subscriber, faulty_audio
):
    tag = {"topic": "plc/pump", "field": "value"}
    daemon.write_config(machines=[daemon.settings["machines"][0] | {"running": tag}])
    card = sound_cards.add_card("vmic")
    card.play_audio(faulty_audio, speed=40, loop=True)
    broker.publish("plc/pump", {"value": False}, retain=True)
    daemon.start()
    subscriber.wait_for_payload("/health", ok=True, state="off")
    card.wait_for_playback(30)
    card.play_audio(pump.generate_stopped(), speed=40, loop=True)
    card.wait_for_playback(30)
    assert subscriber.get_payloads("/event") == []

    broker.publish("plc/pump", {"value": True})
    assert subscriber.wait_for_payload("/event", active=True)["cause"] == "stopped"


def test_expired_tag_is_unknown_and_degrades_health(daemon, sound_cards, broker, subscriber, faulty_audio):
    daemon.write_config(
        machines=[daemon.settings["machines"][0] | {"running": {"topic": "plc/pump", "expires_s": 2}}]
    )
    sound_cards.add_card("vmic").play_audio(faulty_audio, speed=40, loop=True)
    broker.publish("plc/pump", "0", retain=True)
    daemon.start()
    subscriber.wait_for_payload("/alarm", active=True)
    health = subscriber.get_payloads("/health")[-1]
    assert health["status"] == "maintenance_required"
    assert "plc/pump has expired" in health["reason"]


def test_shadow_mode_records_events_without_publishing_alarms(daemon, sound_cards, subscriber, faulty_audio):
    daemon.write_config(alarm={"shadow": True})
    sound_cards.add_card("vmic").play_audio(faulty_audio, speed=40, loop=True)
    daemon.start()
    (event,) = wait_until(daemon.history.list_events)
    assert daemon.stop() == 0
    subscriber.wait_for_payload("/online", online=False)
    assert event.shadow
    assert subscriber.get_payloads("/event") == []
    assert {(alarm["active"], alarm["level"]) for alarm in subscriber.get_payloads("/alarm")} == {
        (False, "normal")
    }
    assert not any(score["alarm"] for score in subscriber.get_payloads("/score"))


def test_new_machine_is_calibrated_while_daemon_holds_card(daemon, sound_cards, subscriber, normal_audio):
    daemon.write_config(machines=[{"id": "new", "device": "vmic", "far_channel": 1}])
    sound_cards.add_card("vmic").play_audio(normal_audio, speed=30, loop=True)
    daemon.start()
    subscriber.wait_for_payload("/health", status="failure", reason="not calibrated")
    daemon.run_command("calibrate", "normal", "--minutes", 1.2)
    subscriber.wait_for_payload("/health", ok=True)
    assert any(
        "recording for calibration" in health["reason"] for health in subscriber.get_payloads("/health")
    )


def test_status_and_check_name_a_broken_tensorrt(daemon, sound_cards, normal_audio, tmp_path):
    graph = (
        '<ir_version: 8, opset_import: ["": 17]> f (float[n, 16000] x) => (float[n, 16000] y) { y = Abs(x) }'
    )
    onnx.save(onnx.parser.parse_model(graph), tmp_path / "model.onnx")
    manifest = {"name": "abs", "shape": "embedding", "window_samples": 16_000}
    (tmp_path / "manifest.json").write_text(
        json.dumps(manifest | {"inputs": [{"name": "x", "kind": "waveform"}]})
    )
    (tmp_path / "tensorrt.py").write_text("raise ImportError('libnvinfer.so.10: cannot open')")
    daemon.env["PYTHONPATH"] = str(tmp_path)
    daemon.write_config(model=str(tmp_path), machines=[{"id": "fan", "device": "vmic"}])
    sound_cards.add_card("vmic").play_audio(normal_audio, speed=10, loop=True)
    daemon.start()
    daemon.wait_for_log("Model abs on cpu")
    for arguments in ["status"], ["check", "--seconds", "1"]:
        assert "libnvinfer.so.10: cannot open" in daemon.run_command(*arguments).stdout
