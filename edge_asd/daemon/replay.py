"""Runs the daemon on recordings at full speed, with a clock derived from the sample count."""

import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.audio.files import find_audio, read_blocks
from edge_asd.audio.hops import HOP_SAMPLES, HopBuffer
from edge_asd.config.channel_layout import ChannelLayout
from edge_asd.config.schema import Config
from edge_asd.daemon.core import AudioChunk, Daemon
from edge_asd.detector import Detector, WindowScore
from edge_asd.errors import EdgeAsdError, InputError
from edge_asd.monitor.pipeline import LookaheadScorer
from edge_asd.monitor.timestamp import Timestamp
from edge_asd.scoring.format_mismatch import create_format_validator

_END_TIME_KEY = "replay-end"


class _SampleClock:
    def __init__(self) -> None:
        self.start_time, self.sample_count = time.time(), 0

    def get_time(self) -> Timestamp:
        elapsed_s = self.sample_count / RATE_HZ
        return Timestamp(self.start_time + elapsed_s, elapsed_s)


def _raise_error(error: InputError) -> None:
    raise error


def replay_recordings(
    config: Config, paths: Sequence[Path], on_error: Callable[[InputError], None] = _raise_error
) -> None:
    """Replay the recordings in order to the config's only machine, with timestamps from the current time.

    If `on_error` returns, the rest of the failed file is skipped and the replay continues.
    """
    layout = ChannelLayout.from_config(config)
    # The decoder selects the machine's channels, so the daemon receives them close first.
    machine = config.get_single_machine().model_copy(update={"close_channel": 0, "far_channel": 1})
    clock = _SampleClock()
    with Daemon(config.model_copy(update={"machines": (machine,)}), clock.get_time, replay=True) as daemon:
        # The previous replay's timestamps may extend into the future. This one follows them in the history.
        clock.start_time = max(clock.start_time, daemon.history_writer.get_value(_END_TIME_KEY) or 0)
        daemon.load_model_and_banks()
        daemon.process_chunks([])
        if daemon.get_bank(machine.id) is None:
            health = daemon.get_status()["machines"][machine.id]["health"]
            raise EdgeAsdError(f"Cannot replay to machine {machine.id}: {health and health['reason']}")
        for path in find_audio(paths):
            try:
                _replay_file(daemon, machine.id, path, layout, clock)
            except InputError as error:
                on_error(error)
            finally:
                daemon.history_writer.save_value(_END_TIME_KEY, clock.get_time().unix_s)


def _replay_file(
    daemon: Daemon, machine_id: str, path: Path, layout: ChannelLayout, clock: _SampleClock
) -> None:
    daemon.mark_gap(machine_id)
    bank, hop_buffer, lookahead = daemon.get_bank(machine_id), HopBuffer(), LookaheadScorer()
    first_sample, sample_count = clock.sample_count, 0

    def score_jobs(
        buffered: np.ndarray, jobs: Sequence[tuple[Detector, np.ndarray]]
    ) -> list[list[WindowScore]]:
        return [lookahead.score_chunk(detector, buffered) for detector, _ in jobs]

    channel_map, validate_block = layout.get_channel_map(path), create_format_validator(path, bank)
    for block in read_blocks(path, bank.channels if bank else None, channel_map, validate_block):
        sample_count += len(block)
        chunks = hop_buffer.push_block(block)
        for start in range(0, len(chunks), HOP_SAMPLES):
            clock.sample_count += HOP_SAMPLES
            chunk = AudioChunk(machine_id, chunks[start : start + HOP_SAMPLES], clock.get_time())
            daemon.process_chunks([chunk], partial(score_jobs, chunks[start:]))
    clock.sample_count = first_sample + sample_count
    if sample_count < (window_s := daemon.model.window_s) * RATE_HZ:
        raise InputError(
            f"{path}: is too short to score: {sample_count / RATE_HZ:.1f} s, and a window is {window_s:g} s."
        )
