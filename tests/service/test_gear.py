"""End-to-end test on real recordings, from a virtual sound card to the real mosquitto_sub."""

import json
import subprocess

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.audio.files import read
from tests.fixtures.broker import wait_until


def test_mosquitto_sub_receives_gear_alarm_and_clearing(
    data_directory, daemon, sound_cards, broker, subscriber, tmp_path
):
    daemon.write_config(machines=[{"id": "gear", "device": "vmic"}])
    daemon.run_command("calibrate", "normal", data_directory / "stream/gear_calibration.flac")
    normal_audio, faulty_audio = (
        read(data_directory / f"stream/gear_{name}.flac") for name in ("normal", "fault")
    )
    segments = (
        normal_audio[: 180 * RATE_HZ],
        faulty_audio[: 60 * RATE_HZ],
        normal_audio[180 * RATE_HZ : 245 * RATE_HZ],
    )
    output_path = tmp_path / "received"
    command = ["mosquitto_sub", "-h", "127.0.0.1", "-p", str(broker.port), "-t", "edge-asd/+/gear/alarm"]
    with output_path.open("w") as output_file, subprocess.Popen(command, stdout=output_file) as mosquitto_sub:
        try:
            card = sound_cards.add_card("vmic", rate_hz=48_000)
            daemon.start()
            wait_until(output_path.read_text)
            card.play_audio(np.concatenate(segments), speed=60)
            wait_until(lambda: len(subscriber.get_payloads("/score")) >= 290, 120)
            wait_until(lambda: '"count":1' in output_path.read_text().rpartition('"level":"normal"')[2])
            assert daemon.measure_pss_mb() < 150
        finally:
            mosquitto_sub.kill()

    alarms = [json.loads(line) for line in output_path.read_text().splitlines()]
    assert [alarm["active"] for alarm in alarms if alarm["level"] != "warning"] == [False, True, False]
    assert not any(alarm["replay"] or alarm["test"] for alarm in alarms)
    # The first score belongs to the window that ends at 10 s.
    alarm_times_s = [
        10 + index for index, score in enumerate(subscriber.get_payloads("/score")) if score["alarm"]
    ]
    assert 180 < alarm_times_s[0] <= 180 + 30
    assert 240 <= alarm_times_s[-1] < 240 + 60
