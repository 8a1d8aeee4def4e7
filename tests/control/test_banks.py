"""Bank versions, the fit cache, exports and pruning."""

import os
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_asd.control import client
from edge_asd.store import banks
from edge_asd.store.archive import extract_archive
from edge_asd.store.banks import BankStore
from edge_asd.store.lock import lock_state_directory
from edge_asd.store.reference_audio import RecordingStager, build_references, verify_recording
from edge_asd.store.versions import FORMAT, Recording
from tests.fixtures.disk import TmpfsDisk
from tests.fixtures.pump import generate_faulty, generate_running, generate_stopped
from tests.fixtures.recordings import run_edge_asd

KILL_SCRIPT = Path(__file__).with_name("kill_at_every_write.py")


def flip_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_undo_reverts_changes_in_order_and_can_be_reverted(cli):
    loud_audio = generate_running(30, seed=7, gain=3.0)
    scores_before = cli.compute_scores(loud_audio)
    cli.calibrate("normal", generate_running(60, seed=8, gain=3.0))
    scores_after = cli.compute_scores(loud_audio)
    assert np.median(scores_after) < 1 < np.median(scores_before)

    assert cli.run_json("bank", "undo")["version"] == 4
    assert cli.compute_scores(loud_audio) == scores_before
    cli.run("bank", "undo")
    assert "not calibrated" in cli.run("score", cli.directory / "input.wav", status=1).stderr
    cli.run("bank", "undo")
    assert "no change to undo" in cli.run("bank", "undo", status=1).stderr
    cli.run("bank", "undo", "--to", 3)
    assert cli.compute_scores(loud_audio) == scores_after
    assert "version 99 of machine does not exist" in cli.run("bank", "undo", "--to", 99, status=1).stderr
    versions = cli.run_json("bank", "list")["machine"]["versions"]
    assert [version["normal_s"] for version in versions] == [0, 150, 210, 150, 0, 0, 210]
    assert "back to version 3" in cli.run("bank", "list").stdout


def test_json_results_have_the_documented_fields(cli):
    bank_fields = {"machine", "version", "reason", "calibration"}
    ingest_fields = bank_fields | {"new_sound", "problems", "notes"}
    path, export_path = cli.write_audio("fault.wav", generate_faulty(12)), cli.directory / "bank.zip"
    assert cli.run_json("calibrate", "fault", path).keys() == ingest_fields | {"kind"}
    assert cli.run_json("calibrate", "fault", path).keys() == ingest_fields - {"new_sound"}
    assert cli.run_json("bank", "rebuild").keys() == bank_fields
    assert cli.run_json("bank", "export", export_path).keys() == {"machines", "reason", "file"}
    assert cli.run_json("bank", "undo", "--to", 0).keys() == bank_fields | {"new_sound"}
    assert cli.run_json("bank", "import", export_path).keys() == ingest_fields


def test_sigkill_at_any_write_leaves_the_old_or_the_new_version(empty_cli):
    empty_cli.calibrate("normal", generate_running(60, seed=5)[:, :1])
    path = empty_cli.write_audio("loud.wav", generate_running(12, seed=6, gain=3.0)[:, :1])
    command = [sys.executable, KILL_SCRIPT, empty_cli.state_dir, "calibrate", "normal", path]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    *killed_names, completed_name = output.split()

    probe_audio = generate_running(10, seed=7, gain=3.0)
    old_scores = empty_cli.compute_scores(probe_audio)
    new_scores = empty_cli.with_state(completed_name).compute_scores(probe_audio)
    assert old_scores != new_scores and len(killed_names) >= 9
    version_numbers = []
    for cli in map(empty_cli.with_state, killed_names):
        version = cli.store.read_current_version()
        version_numbers.append(version.number)
        assert cli.compute_scores(probe_audio) == {1: old_scores, 2: new_scores}[version.number]
        assert all(verify_recording(cli.store, recording) for recording in version.recordings)
        cli.run("bank", "rebuild")
        assert len(list(cli.store.audio_directory.iterdir())) == version.number
        assert not list(cli.state_dir.rglob(".*"))
    assert version_numbers == sorted(version_numbers) and set(version_numbers) == {1, 2}


def test_changed_scoring_settings_invalidate_the_cached_fit(cli, calibrated_state_dir):
    options = cli.write_config(scoring={"max_entries": 20})
    audio, bank_files = generate_faulty(12), cli.read_bank_files()
    refitted_scores = cli.compute_scores(audio, *options)
    assert refitted_scores != cli.compute_scores(audio)
    assert cli.read_bank_files() == bank_files

    recalibrated_cli = cli.with_state("recalibrated")
    for kind in "noise", "normal":
        recalibrated_cli.run("calibrate", kind, calibrated_state_dir.parent / f"{kind}.wav", *options)
    assert recalibrated_cli.compute_scores(audio, *options) == refitted_scores

    assert cli.run_json("bank", "rebuild", *options)["version"] == 2
    shutil.rmtree(cli.store.audio_directory)
    assert cli.compute_scores(audio, *options) == refitted_scores


def test_corrupt_fit_is_recomputed(cli):
    scores = cli.compute_scores(generate_faulty(12))
    for path in (cli.store.directory / "fits").iterdir():
        flip_bit(path)
    assert cli.compute_scores(generate_faulty(12)) == scores


def test_corrupt_version_is_rejected_and_undo_restores_the_previous_one(cli):
    scores = cli.compute_scores(generate_faulty(12))
    cli.run("bank", "forget", "noise")
    flip_bit(cli.store.directory / "versions" / "000003")
    for command in ("score", cli.directory / "scored.wav"), ("bank", "list"):
        assert "000003 is damaged" in cli.run(*command, status=1).stderr
    assert "damaged" in cli.run("status", status=3).stdout
    cli.run("bank", "undo")
    assert cli.compute_scores(generate_faulty(12)) == scores


def test_corrupt_audio_is_reported_and_import_repairs_it(cli):
    cli.run("bank", "export", export_path := cli.directory / "backup.zip")
    flip_bit(cli.store.get_audio_path(cli.store.read_current_version().recordings[-1].id))
    shutil.rmtree(cli.store.directory / "fits")
    for command in ("bank", "rebuild"), ("bank", "export", cli.directory / "other.zip"):
        assert "normal.wav of machine is damaged" in cli.run(*command, status=1).stderr
    assert not (cli.directory / "other.zip").exists()
    cli.run("bank", "import", export_path)
    assert min(cli.compute_scores(generate_faulty(12))) > 1


def test_export_and_config_restore_all_machines(cli):
    config_options = cli.write_config(machines=[{"id": "007"}, {"id": "Pumpe ü"}, {"id": "spare"}])
    for machine_id in "007", "Pumpe ü":
        shutil.copytree(cli.store.directory, cli.state_dir / "banks" / machine_id)
    cli.calibrate("fault", generate_faulty(12, seed=9), "--name", "worn", "--machine", "007", *config_options)
    cli.run("bank", "export", export_path := cli.directory / "backup.zip", *config_options)
    assert export_path.stat().st_mode & 0o077 == 0

    new_cli, audio = cli.with_state("new box"), generate_faulty(12)
    assert "--from" in new_cli.run("bank", "import", export_path, status=1).stderr
    new_cli.run("bank", "import", export_path, *config_options)
    for machine_id in "007", "Pumpe ü":
        options = ("--machine", machine_id, *config_options)
        assert new_cli.score_windows(audio, *options) == cli.score_windows(audio, *options)
    result = new_cli.run_json(
        "bank", "import", export_path, "--from", "007", "--machine", "spare", *config_options
    )
    assert result["calibration"]["faults"] == ["worn"]
    assert len(extract_archive(export_path, cli.directory / "extracted")) == 5


def test_export_without_config_has_all_banks_and_is_owned_by_the_sudo_user(cli, monkeypatch):
    shutil.copytree(cli.store.directory, cli.state_dir / "banks" / "pump-1")
    monkeypatch.setenv("SUDO_UID", "1234")
    export_path = cli.directory / "backup.zip"
    assert cli.run_json("bank", "export", export_path)["machines"] == ["machine", "pump-1"]
    assert export_path.stat().st_uid == (os.geteuid() or 1234)


def test_export_overwrites_only_with_force_and_on_success(cli):
    (export_path := cli.directory / "backup.zip").write_text("last week")
    assert "--force" in cli.run("bank", "export", export_path, status=1).stderr
    cli.run("bank", "export", export_path, "--force", "--fault", "unknown", status=1)
    assert export_path.read_text() == "last week"
    cli.run("bank", "export", export_path, "--force")
    assert zipfile.is_zipfile(export_path)


@pytest.mark.parametrize(
    ("defect", "expected_message"),
    [
        ("truncated_zip", "truncated"),
        ("bit_flip", "damaged"),
        ("audio_file", "not from"),
        ("newer_format", "Upgrade"),
        ("truncated_member", "damaged"),
    ],
)
def test_invalid_export_is_rejected_without_changes(cli, defect, expected_message):
    cli.run("bank", "export", path := cli.directory / "backup.zip")
    if defect == "truncated_zip":
        path.write_bytes(path.read_bytes()[:100_000])
    elif defect == "bit_flip":
        flip_bit(path)
    elif defect == "audio_file":
        path = cli.write_audio("audio.wav", generate_running(1))
    else:
        with (
            zipfile.ZipFile(path) as original,
            zipfile.ZipFile(path := path.with_stem("edited"), "w") as edited,
        ):
            for name in original.namelist():
                content = original.read(name)
                if defect == "newer_format":
                    content = content.replace(b'"format": 1', b'"format": %d' % (FORMAT + 1), 1)
                elif "noise" in name:
                    content = content[:-9]
                edited.writestr(name, content)
    bank_files = cli.read_bank_files()
    assert expected_message in cli.run("bank", "import", path, status=1).stderr
    assert cli.read_bank_files() == bank_files


def test_reference_audio_is_readable_only_by_its_owner(cli):
    paths = [cli.store.audio_directory, *cli.store.audio_directory.iterdir()]
    assert len(paths) == 3
    assert not any(path.stat().st_mode & 0o077 for path in paths)
    assert cli.state_dir.stat().st_mode & 0o007 == 0


@pytest.mark.skipif(os.geteuid() != 0, reason="chown requires root")
def test_files_written_by_root_belong_to_the_state_directory_owner(empty_cli):
    empty_cli.state_dir.mkdir()
    os.chown(empty_cli.state_dir, 4244, 4242)
    empty_cli.calibrate("noise", generate_stopped(12))
    owners = {(path.stat().st_uid, path.stat().st_gid) for path in empty_cli.state_dir.rglob("*")}
    assert owners == {(4244, 4242)}


def test_quota_rejects_new_audio_and_deletes_nothing(cli):
    bank_files = cli.read_bank_files()
    used_mb = cli.store.get_audio_size_bytes(cli.store.read_current_version().recordings) / 1e6
    options = cli.write_config(storage={"reference_max_mb": used_mb + 1})
    assert "reference_max_mb" in cli.calibrate("normal", generate_running(60, 8), *options, status=1).stderr
    assert cli.read_bank_files() == bank_files


@pytest.mark.parametrize(("failure", "expected_message"), [("full", "space"), ("read-only", "read-only")])
def test_unwritable_disk_loses_no_data(empty_cli, calibrated_state_dir, failure, expected_message):
    path = empty_cli.write_audio("normal.wav", generate_running(12))
    with TmpfsDisk(empty_cli.state_dir, size_mb=100) as disk:
        shutil.copytree(calibrated_state_dir, empty_cli.state_dir, dirs_exist_ok=True)
        bank_files = empty_cli.read_bank_files()
        with disk.inject_failure(failure):
            for command in ("calibrate", "normal", path), ("bank", "undo"):
                assert expected_message in empty_cli.run(*command, status=1).stderr.lower()
        assert empty_cli.read_bank_files() == bank_files


def test_state_lock_rejects_a_second_writer_but_allows_readers(cli, monkeypatch):
    monkeypatch.setattr(client, "_LOCK_TIMEOUT_S", 0.3)
    with lock_state_directory(cli.state_dir):
        assert "already running" in cli.run("bank", "undo", status=1).stderr
        assert cli.compute_scores(generate_running(10))
    cli.run("bank", "undo")


def test_mistyped_state_directory_is_not_created(tmp_path):
    for command in ("bank", "undo"), ("bank", "undo", "--to", 0), ("mark", "normal"), ("bank", "forget", "x"):
        run_edge_asd(*command, "--state", tmp_path / "stat", status=1)
    assert not list(tmp_path.iterdir())


@given(
    digit_sets=st.lists(st.sets(st.integers(0, 9), max_size=4), min_size=1, max_size=12),
    max_bytes=st.integers(0, 12),
)
def test_pruning_respects_the_limits_and_keeps_referenced_audio(tmp_path_factory, digit_sets, max_bytes):
    """Every set is a version, and every digit is a recording of 1 byte."""
    store = BankStore(tmp_path_factory.mktemp("state"), "pump")
    store.audio_directory.mkdir(parents=True)
    metadata = {"kind": "normal", "source": "", "duration_s": 1, "channels": 1}
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(banks, "MAX_VERSIONS", 5)
        for previous_number, digits in enumerate(digit_sets):
            recordings = tuple(Recording(sha256=str(digit) * 64, **metadata) for digit in digits)
            for recording in recordings:
                store.get_audio_path(recording.id).write_bytes(b"x")
            store.add_version(recordings, "change", previous_number)
            store.prune_versions(max_bytes)

            versions = store.list_versions()
            referenced_paths = {
                store.get_audio_path(recording.id) for version in versions for recording in version.recordings
            }
            assert referenced_paths == set(store.audio_directory.iterdir())
            assert {previous_number, previous_number + 1} <= {0, *store.list_version_numbers()}
            assert len(versions) <= 5
            pinned_digits = digits | (digit_sets[previous_number - 1] if previous_number else set())
            assert len(referenced_paths) <= max(max_bytes, len(pinned_digits))


@given(split_indices=st.lists(st.integers(1, 39_999), max_size=5, unique=True))
def test_stored_audio_does_not_depend_on_block_sizes(tmp_path_factory, split_indices):
    audio, store = generate_running(2.5), BankStore(tmp_path_factory.mktemp("state"), "pump")
    with RecordingStager(store, 1e9) as stager:
        recording = stager.stage_audio([audio], 2, kind="normal", source="")
        blocks = np.split(audio, sorted(split_indices))
        assert stager.stage_audio(blocks, 2, kind="normal", source="") == recording
        stager.commit_recordings([recording])
    stored_audio = np.concatenate(list(build_references(store, [recording])[0].blocks()))
    np.testing.assert_allclose(stored_audio, audio, atol=2**-22)
