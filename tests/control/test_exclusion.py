"""`bank segments`, `bank exclude` and `bank include`."""

import shlex

import numpy as np
import pytest
import soundfile

from edge_asd.audio import RATE_HZ
from edge_asd_export.sources import find_sources
from tests.fixtures.pump import generate_faulty, generate_running


def parse_commands(output):
    """Return the arguments of the commands that `output` suggests."""
    return [shlex.split(line)[1:] for line in output.splitlines() if line.strip().startswith("edge-asd bank")]


def detects_fault(cli):
    return min(cli.compute_scores(generate_faulty(11, seed=9)[:, 0])) > 1


def test_listed_segment_is_excluded_until_undone_and_survives_an_export(empty_cli):
    cli, audio = empty_cli, np.concatenate([generate_running(120), generate_faulty(80)])[:, 0]
    paths = [
        cli.write_audio("a.wav", audio[: 150 * RATE_HZ]),
        cli.write_audio("b.wav", audio[150 * RATE_HZ :]),
    ]
    _, command = parse_commands(cli.run("calibrate", "normal", *paths).stdout)
    assert parse_commands(cli.run("bank", "segments").stdout)[1] == command and "--through" in command
    assert not detects_fault(cli) and cli.store.read_current_version().format == 1

    calibration = cli.run_json(*command)["calibration"]
    assert 110 <= calibration["normal_s"] <= 120 and not calibration["segments"]
    assert [span["source"] for span in calibration["excluded"]] == [str(path) for path in paths]
    assert detects_fault(cli) and cli.store.read_current_version().format == 2
    assert "already excluded" in cli.run(*command, status=1).stderr

    cli.run("bank", "export", export_path := cli.directory / "bank.zip")
    (restored_cli := cli.with_state("restored")).run("bank", "import", export_path)
    assert restored_cli.run_json("bank", "segments")["excluded"] == calibration["excluded"]
    assert detects_fault(restored_cli)
    (source,) = find_sources(export_path, cli.directory / "scratch")
    assert soundfile.info(source.path).duration == calibration["normal_s"]

    cli.run("bank", "undo")
    assert not detects_fault(cli)


def test_outlier_can_be_included(empty_cli):
    audio = np.concatenate([generate_running(120), generate_faulty(25)])[:, 0]
    output = empty_cli.calibrate("normal", audio).stdout
    (command,) = parse_commands(output)
    assert "are excluded" in output and "covered" not in output and detects_fault(empty_cli)
    assert not empty_cli.run_json(*command)["calibration"]["outliers"]
    assert not detects_fault(empty_cli)


def test_including_an_excluded_span_restores_the_recording(cli):
    recordings = cli.store.read_current_version().recordings
    assert cli.run_json("bank", "exclude", "normal.wav", "0:00", "1:20")["calibration"]["normal_s"] == 70
    assert "70 s of 2.5 min" in cli.run("bank", "list", "--recordings").stdout
    cli.run(*parse_commands(cli.run("bank", "segments").stdout)[-1])
    assert cli.store.read_current_version().recordings == recordings


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (("normal.wav", "90", "2:00"), 2, "expected MIN:SEC"),
        (("normal.wav", "1:00", "1:75"), 2, "expected MIN:SEC"),
        (("normal.wav", "1:00", "0:30"), 1, "expected a time after START"),
        (("normal.wav", "1:00", "1:00:00"), 1, "expected at most 2:30"),
        (("noise.wav", "0:00", "0:30"), 1, "matches 0 recordings"),
        (("normal.wav", "0:00", "2:30"), 1, "Too little audio"),
    ],
)
def test_invalid_span_is_rejected_and_changes_nothing(cli, arguments, status, message):
    bank_files = cli.read_bank_files()
    assert message in cli.run("bank", "exclude", *arguments, status=status).stderr
    assert cli.read_bank_files() == bank_files
