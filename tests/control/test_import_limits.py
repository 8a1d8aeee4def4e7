"""Exports that are hostile, edited or zipped again."""

import json
import tracemalloc
import zipfile

import pytest

from edge_asd.errors import EdgeAsdError, InputError
from edge_asd.store import archive
from edge_asd.store.archive import ArchiveReader
from edge_asd.utils import bounded_json


@pytest.fixture
def members(cli):
    """The files of a valid export, by name."""
    cli.run("bank", "export", path := cli.directory / "export.zip")
    with zipfile.ZipFile(path) as export:
        return {name: export.read(name) for name in export.namelist()}


def write_zip(directory, members, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path := directory / "edited.zip", "w", compression, compresslevel=1) as export:
        for name, content in members.items():
            export.writestr(name, content)
    return path


def edit_recordings(members, **fields):
    contents = json.loads(members["bank.json"])
    for recording in contents["machines"]["machine"]:
        recording.update(fields)
    return members | {"bank.json": json.dumps(contents)}


@pytest.mark.parametrize(
    ("item", "count", "expected_message"),
    [
        ("{}", 3_000_000, "JSON values, expected at most 1500000"),
        ("{}", 11_000_000, "bytes, expected at most 32000000"),
        ("{}", 490_000, "machines.machine.0.sha256: Field required"),
        (json.dumps(dict.fromkeys(range(1001))), 1, "1001 keys, expected at most 1000"),
    ],
    ids=["values", "bytes", "errors", "keys"],
)
def test_oversized_index_is_rejected_in_bounded_memory(tmp_path, item, count, expected_message):
    index = '{"format": 1, "machines": {"machine": [' + f"{item}," * count + "{}]}}"
    path = write_zip(tmp_path, {"bank.json": index}, zipfile.ZIP_DEFLATED)
    tracemalloc.start()
    try:
        with pytest.raises(InputError, match=expected_message):
            ArchiveReader(path)
        assert tracemalloc.get_traced_memory()[1] < 100e6
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"scale": 1e30}, "machines.machine.0: scale is 1e+30, expected at most 2097152"),
        ({"duration_s": 1e308}, "duration_s is 1e+308, expected at most"),
        ({"duration_s": 1}, "is not the expected 2-channel FLAC file of 1 s"),
        ({"channels": 3}, "machines.machine.0.channels: Input should be 1 or 2 (found 3)"),
        ({"source": "x" * 5000}, "the length of source is 5000, expected at most 4096"),
        ({"sha256": "0" * 64}, "0000000000000000.flac' is missing"),
    ],
)
def test_invalid_recording_is_named_and_changes_nothing(cli, members, fields, expected_message):
    path, bank_files = write_zip(cli.directory, edit_recordings(members, **fields)), cli.read_bank_files()
    assert expected_message in cli.run("bank", "import", path, status=1).stderr
    assert cli.read_bank_files() == bank_files


def test_terminal_escapes_are_printed_as_text(cli, members):
    edited = edit_recordings(members, source="a\x1b]0;title\x07.wav")
    cli.run("bank", "import", write_zip(cli.directory, edited))
    assert "a?]0;title?.wav" in cli.run("bank", "list", "--recordings").stdout
    with ArchiveReader(write_zip(cli.directory, edit_recordings(members, event="\x1b[2J"))) as reader:
        assert {recording.event for recording in reader.contents.machines["machine"]} == {"?[2J"}


@pytest.mark.parametrize("separator", ["/", "\\"])
def test_export_that_is_zipped_again_inside_a_directory_is_imported(cli, members, separator):
    nested = {f"backup/may/{name}".replace("/", separator): content for name, content in members.items()}
    nested["__MACOSX/backup/may/._bank.json"] = b"\0"
    restored_cli = cli.with_state("restored")
    restored_cli.run("bank", "import", write_zip(cli.directory, nested, zipfile.ZIP_DEFLATED))
    assert restored_cli.store.read_current_version().recordings == cli.store.read_current_version().recordings


def test_two_exports_in_one_zip_are_rejected(tmp_path):
    with pytest.raises(InputError, match=r"2 files named bank\.json, expected 1"):
        ArchiveReader(write_zip(tmp_path, {"a/bank.json": "{}", "b/bank.json": "{}"}))


def test_recording_that_is_listed_repeatedly_counts_once(tmp_path, members):
    contents = json.loads(members["bank.json"])
    contents["machines"]["machine"] *= 100
    with ArchiveReader(write_zip(tmp_path, members | {"bank.json": json.dumps(contents)})) as reader:
        assert len(reader.contents.machines["machine"]) == 2


def test_decompression_bombs_are_rejected_on_opening(tmp_path, members):
    zeros = dict.fromkeys(members, bytes(4_000_000)) | {"bank.json": members["bank.json"]}
    with pytest.raises(InputError, match="expands to 8000000 bytes, expected at most 20 times"):
        ArchiveReader(write_zip(tmp_path, zeros, zipfile.ZIP_DEFLATED))
    with pytest.raises(InputError, match="compression method 12"):
        ArchiveReader(write_zip(tmp_path, {"bank.json": "{}"}, zipfile.ZIP_BZIP2))


def test_too_many_members_are_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(archive, "MAX_MEMBER_COUNT", 5)
    with pytest.raises(InputError, match="has 6 files, expected at most 5"):
        ArchiveReader(write_zip(tmp_path, dict.fromkeys("abcdef", "")))


def test_export_that_could_not_be_imported_is_not_written(tmp_path, monkeypatch):
    monkeypatch.setattr(bounded_json, "MAX_JSON_BYTES", 10)
    with (tmp_path / "a.zip").open("wb") as file, pytest.raises(EdgeAsdError, match="with --machine"):
        archive.write_archive(file, archive.Contents(machines={}), {})
