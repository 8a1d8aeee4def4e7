"""The storage and CSV export of condition indicators and events, and the export of clips."""

import csv
import io
import json
import stat

import numpy as np
import pytest
import soundfile
from click.testing import CliRunner
from pydantic import ValidationError

from edge_asd.cli import main
from edge_asd.config.schema import MachineConfig, StorageConfig
from edge_asd.messages import Finding, format_utc
from edge_asd.store.evidence import find_clip
from edge_asd.store.history import History, OperatorAction
from edge_asd.store.history_writer import HistoryWriter
from tests.fixtures import pump
from tests.fixtures.history import DAY_S, fill_history
from tests.fixtures.payloads import START_TIME, make_condition, make_event


def test_old_indicators_are_averaged_over_running_time_and_then_deleted(tmp_path):
    minute_count = 10 * 1440
    cycle = [(60, 1.0), (20, 5.0), *[(0, 0)] * 8]
    with HistoryWriter(tmp_path, StorageConfig(history_days=8)) as writer:
        for minute in range(minute_count):
            writer.record_payload(make_condition(minute, *cycle[minute % 10]))
            if minute % 1440 == 1439:
                writer.flush()
    points = History(tmp_path).get_condition_trend("pump")
    assert sum(point.span_s for point in points) == pytest.approx(8 * DAY_S, rel=0.05)
    old_points = [point for point in points if point.span_s == 600]
    assert {(point.values["measured_s"], point.values["level_db"]) for point in old_points} == {(80, 2)}
    assert old_points[0].values["starts"] == (old_points[0].time - START_TIME) // 60 + 9
    assert (points[-1].span_s, points[-1].values["kurtosis"]) == (60, None)


@pytest.fixture(scope="module")
def site(tmp_path_factory):
    directory = tmp_path_factory.mktemp("export")
    config = {"machines": [{"id": "pump", "display_name": "=Pumpe Süd", "location": "007"}, {"id": "fan"}]}
    (directory / "config.yaml").write_text(json.dumps(config))
    fill_history(directory / "state", "pump", START_TIME, 0.1, 2, 1, pump.generate_running(30))
    finding = Finding(kind="impacts", direction="new", frequency_hz=87, band_hz=(2000, 4000), change_db=-1.5)
    with HistoryWriter(directory / "state", StorageConfig()) as writer:
        for minute in range(3):
            writer.record_payload(make_condition(minute, measured_s=60 * (minute != 1), value=-2.5))
        fields = {"note": '@SUM(A1), "a"\nb;=1+1\n=2', "root_cause": "-bearing", "findings": (finding,)}
        writer.record_payload(
            make_event("20270115-080000-abcdef", end=START_TIME + 90, description="impacts", **fields)
        )
        writer.record_payload(make_event("fan-1", machine="fan", start=START_TIME + 3600))
        writer.record_action(OperatorAction("pump", START_TIME, "shelve", "+anna"))
    return directory


def run_export(site, *arguments):
    return CliRunner().invoke(main, ["export", *map(str, arguments), "--config", str(site / "config.yaml")])


def export_rows(site, *arguments):
    result = run_export(site, *arguments)
    assert result.exit_code == 0, result.output
    return list(csv.DictReader(io.StringIO(result.stdout_bytes.decode("utf-8-sig"), newline="")))


def test_events_are_exported_with_findings_and_without_formulas(site):
    (row,) = export_rows(
        site, "events", "--since", format_utc(START_TIME), "--until", format_utc(START_TIME + 100)
    )
    expected = {
        "id": "20270115-080000-abcdef",
        "display_name": "'=Pumpe Süd",
        "location": "'007",
        "start": format_utc(START_TIME),
        "duration_s": "90",
        "description": "impacts",
        "finding_frequency_hz": "87.0",
        "finding_change_db": "-1.5",
        "note": "'@SUM(A1), \"a\"\nb;'=1+1\n'=2",
        "root_cause": "'-bearing",
    }
    assert {name: row[name] for name in expected} == expected
    assert len(export_rows(site, "events")) == 4
    assert [row["id"] for row in export_rows(site, "events", "--machine", "fan")] == ["fan-1"]


def test_time_series_are_exported_for_a_time_range(site):
    time_range = "--since", format_utc(START_TIME - 10), "--until", format_utc(START_TIME + 100)
    indicators = export_rows(site, "indicators", *time_range)
    assert [(row["time"], row["level_db"], row["starts"]) for row in indicators] == [
        (format_utc(START_TIME), "-2.5", "0"),
        (format_utc(START_TIME + 60), "", "1"),
    ]
    scores = export_rows(site, "scores", *time_range)
    assert [row["time"] for row in scores] == [
        format_utc(START_TIME + offset_s) for offset_s in range(-10, 0)
    ]
    assert [row["status"] for row in export_rows(site, "health")] == ["failure", "ok"]
    assert [row["by"] for row in export_rows(site, "actions", *time_range)] == ["'+anna"]


@pytest.mark.parametrize("name", ["clip.flac", "clip.WAV"])
def test_exported_clip_is_lossless_and_private(site, tmp_path, name):
    assert run_export(site, "clip", "1-pump", "--out", tmp_path / name).exit_code == 0
    expected, _ = soundfile.read(find_clip(site / "state", "1-pump").path, dtype="int32")
    np.testing.assert_array_equal(soundfile.read(tmp_path / name, dtype="int32")[0], expected)
    assert not (tmp_path / name).stat().st_mode & stat.S_IROTH


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        (["clip", "0-pump"], "has no clip"),
        (["clip", "../history"], "holds no event"),
        (["clip", "1-pump", "--out", "clip.mp3"], "must end in .flac or .wav"),
        (["events", "--out", "state/history.db"], "exists"),
        (["events", "--since", "1h", "--until", "2h"], "--since must be before --until"),
    ],
)
def test_invalid_export_is_refused_and_changes_nothing(site, monkeypatch, arguments, expected_error):
    monkeypatch.chdir(site)
    contents = {path: path.read_bytes() for path in site.rglob("*") if path.is_file()}
    result = run_export(site, *arguments)
    assert result.exit_code
    assert expected_error in result.output
    assert contents == {path: path.read_bytes() for path in site.rglob("*") if path.is_file()}


@pytest.mark.parametrize("label", ["", " ", "a\nb", "\x1b[2J", "x" * 101])
def test_label_must_be_one_short_line(label):
    with pytest.raises(ValidationError, match="one line of 1 to 100 characters"):
        MachineConfig(location=label)
