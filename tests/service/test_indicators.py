"""Condition indicators, counters and descriptions, from a recording to the broker, the log and the CLI."""

import csv
import io

import numpy as np
import pytest

from edge_asd.audio import RATE_HZ
from edge_asd.messages import BAND_FIELDS
from tests.fixtures import pump
from tests.fixtures.daemon import write_audio

LABELS = {"display_name": "Feed pump 1", "location": "Hall B"}


def test_indicators_cover_only_running_time_and_counters_persist(
    daemon, subscriber, normal_audio, faulty_audio, tmp_path
):
    daemon.write_config(machines=[daemon.settings["machines"][0] | LABELS])
    stopped = pump.generate_stopped()
    stop_with_bang = pump.add_noise_bursts(stopped, [30], 1, level_db=25)
    # The first window ends after 10 s, so the intervals end at 69 s, 129 s and so on.
    parts = [normal_audio, stopped[: 20 * RATE_HZ], stop_with_bang, normal_audio, stopped[: 49 * RATE_HZ]]
    daemon.run_command("run", "--publish", "--input", write_audio(tmp_path / "1.wav", np.concatenate(parts)))
    subscriber.wait_for_payload("/online", online=False)
    first, second, *_, last = subscriber.get_payloads("/condition")
    assert 45 <= first["measured_s"] <= 55
    assert first["level_dbfs"] == pytest.approx(20 * np.log10(normal_audio[:, 0].std()), abs=0.5)
    assert [first[field] for field in ("level_db", *BAND_FIELDS.values())] == pytest.approx([0] * 9, abs=1)
    assert (second["measured_s"], second["level_db"], second["starts"]) == (0, None, 0)
    assert (last["starts"], last["run_hours"] * 3600) == (1, pytest.approx(120, abs=3))

    fault_path = write_audio(
        tmp_path / "2.wav", np.concatenate([faulty_audio] * 2 + [faulty_audio[: 9 * RATE_HZ]])
    )
    log = daemon.run_command("run", "--publish", "--input", fault_path).stderr
    event = subscriber.wait_for_payload("/event", change="started", **LABELS)
    finding = event["findings"][0]
    # pump.generate_faulty adds impacts at 153.2 Hz with the power of the machine.
    assert (finding["kind"], finding["frequency_hz"]) == ("impacts", pytest.approx(153.2, abs=0.3))
    assert event["level_change_db"] == pytest.approx(3, abs=0.5)
    assert event["description"].startswith("impacts at 153 Hz, new, in 2-4 kHz")
    assert event["description"] in log
    assert subscriber.wait_for_payload("/alarm", active=True, **LABELS)["description"] == event["description"]
    assert "impacts at 153 Hz" in daemon.run_command("events").stdout
    assert "pump (Feed pump 1, Hall B)" in daemon.run_command("status", check=False).stdout

    *_, row = csv.DictReader(io.StringIO(daemon.run_command("export", "indicators").stdout))
    assert (row["display_name"], row["starts"], row["measured_s"]) == ("Feed pump 1", "2", "60")
    assert float(row["level_db"]) == pytest.approx(3, abs=0.5)
    assert float(row["run_hours"]) * 3600 == pytest.approx(240, abs=12)
