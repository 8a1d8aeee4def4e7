"""The state and the assertions that the targets share."""

import io
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import soundfile

from edge_asd.audio import RATE_HZ
from edge_asd.banks.refit import RefitJob
from edge_asd.config.schema import Config
from edge_asd.control.local import LocalContext
from edge_asd.errors import EdgeAsdError
from edge_asd.store.reference_audio import build_references


class DecodingContext(LocalContext):
    """Decodes the recordings of a change and then rejects it, because a fit takes seconds. Opens no card."""

    def run_refit(self, job: RefitJob, on_step):
        for reference in build_references(job.store, job.new_recordings):
            for block in reference.blocks():
                assert np.isfinite(np.square(block)).all()
        raise EdgeAsdError("The fit is skipped.")

    def capture_audio(self, machine, calibrating):
        raise EdgeAsdError("There is no sound card.")


def encode_flac(channel_count: int) -> bytes:
    file = io.BytesIO()
    soundfile.write(file, np.full((1600, channel_count), 0.5), RATE_HZ, "PCM_24", format="FLAC")
    return file.getvalue()


def delete_banks(config: Config) -> None:
    shutil.rmtree(config.state_dir / "banks", ignore_errors=True)


def assert_printable(text: str) -> None:
    assert text.replace("\n", "").isprintable(), ascii(text)


@contextmanager
def fail_on_logged_exception() -> Iterator[None]:
    """The daemon logs an unexpected exception and continues, which would hide it from the fuzzer."""
    records: list[logging.LogRecord] = []
    handler = logging.Handler()
    handler.emit = records.append
    logging.root.addHandler(handler)
    try:
        yield
    finally:
        logging.root.removeHandler(handler)
    for record in records:
        if record.exc_info:
            raise record.exc_info[1]
