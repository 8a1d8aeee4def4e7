"""`bank import`. An input is a zip file, or a bank.json that is zipped with valid audio (for the CRCs)."""

import hashlib
import io
import json
import zipfile
from pathlib import Path

from edge_asd.config.schema import Config
from edge_asd.control import transfer
from edge_asd.control.callbacks import ClientCallbacks
from edge_asd.control.handler import CommandHandler
from edge_asd.control.requests import parse_request
from edge_asd.errors import EdgeAsdError
from edge_asd.store.banks import BankStore
from fuzz.fixtures import DecodingContext, assert_printable, delete_banks, encode_flac

_FLAC_FILES = {channel_count: encode_flac(channel_count) for channel_count in (1, 2)}


def build_recording(kind: str, channel_count: int) -> dict:
    checksum = hashlib.sha256(_FLAC_FILES[channel_count]).hexdigest()
    fields = {"sha256": checksum, "kind": kind, "label": "worn", "source": "a.wav", "event": "7"}
    return fields | {"duration_s": 0.1, "channels": channel_count, "scale": 1.0}


def _build_index(*kinds: str) -> bytes:
    machines = {"machine": [build_recording(kind, index + 1) for index, kind in enumerate(kinds)], "pump": []}
    return json.dumps({"format": 1, "faults_only": "peer" in kinds, "machines": machines}).encode()


def build_zip(index: bytes, prefix: str = "", compression: int = zipfile.ZIP_STORED) -> bytes:
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w", compression) as archive:
        archive.writestr(f"{prefix}bank.json", index)
        for kind in "normal", "noise", "fault", "peer":
            for content in _FLAC_FILES.values():
                name = f"{prefix}machine/{kind}/{hashlib.sha256(content).hexdigest()[:16]}.flac"
                archive.writestr(name, content)
    return file.getvalue()


def create_target(directory: Path):
    config = Config(state_dir=directory / "state", machines=[{"id": "machine"}, {"id": "pump"}])
    handler, path = CommandHandler(DecodingContext(config)), directory / "bank.zip"

    def run_command(_config, request, _on_progress, **callbacks):
        return handler.execute_command(parse_request(request), ClientCallbacks(**callbacks))

    transfer.run_command = run_command

    def test_input(data: bytes) -> None:
        path.write_bytes(data if data.startswith(b"PK") else build_zip(data))
        try:
            assert_printable(transfer.import_archive(config, path, None).reason)
        except EdgeAsdError as error:
            assert_printable(str(error))
        for recording in BankStore(config.state_dir, "machine").read_current_version().recordings:
            assert_printable(f"{recording.source}{recording.role}{recording.event}")
        delete_banks(config)

    indexes = [_build_index(*kinds) for kinds in (("normal", "noise"), ("noise", "fault"), ("fault", "peer"))]
    return test_input, [*indexes, build_zip(indexes[0]), build_zip(indexes[1], "a/", zipfile.ZIP_DEFLATED)]
