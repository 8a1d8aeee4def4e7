"""Pruning by age in processes whose wall clock libfaketime shifts."""

import os
import shutil
import subprocess
import sys
import time

import pytest

from edge_asd.config.schema import StorageConfig
from edge_asd.store.evidence import EvidenceRecorder
from edge_asd.store.history import History
from tests.fixtures.history import DAY_S, fill_history

RUN_STORES = """
import sys, time, pathlib
from edge_asd.config.schema import StorageConfig
from edge_asd.messages import Score
from edge_asd.store.evidence import EvidenceRecorder
from edge_asd.store.history_writer import HistoryWriter
state_dir, storage = pathlib.Path(sys.argv[1]), StorageConfig(history_days=8)
EvidenceRecorder(state_dir, storage).close(60)
with HistoryWriter(state_dir, storage) as writer:
    writer.record_payload(Score(machine="pump", time=time.time(), score=0.1))
"""


def create_clips(state_dir, *ages_days):
    (state_dir / "evidence").mkdir()
    for age_days in ages_days:
        (path := state_dir / "evidence" / f"{age_days}.flac").touch()
        os.utime(path, (0, time.time() - age_days * DAY_S))


def list_clips(state_dir):
    return sorted(int(path.stem) for path in (state_dir / "evidence").iterdir())


def run_stores(state_dir, offset_days):
    if not shutil.which("faketime"):
        pytest.skip("faketime is not installed")
    environment = os.environ | {"NO_FAKE_STAT": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"}
    command = ["faketime", "-f", f"{offset_days:+}d", sys.executable, "-c", RUN_STORES, state_dir]
    subprocess.run(command, env=environment, check=True, timeout=120)


def test_starts_with_a_wrong_clock_delete_nothing_and_clips_still_expire(tmp_path):
    create_clips(tmp_path, 0, 20, 29)
    fill_history(tmp_path, "pump", time.time(), days=0.1, event_count=3)
    history, end = History(tmp_path), time.time() - 600
    stored = history.list_events(), history.get_trend("pump", end=end)
    for offset_days in (60, -400, 0):
        run_stores(tmp_path, offset_days)
        assert list_clips(tmp_path) == [0, 20, 29]
    assert stored[0] == history.list_events()
    assert stored[1] == history.get_trend("pump", start=end - DAY_S, end=end)
    run_stores(tmp_path, 2)  # A weekend's downtime.
    assert list_clips(tmp_path) == [0, 20]


def test_step_during_a_run_deletes_no_clip_of_an_earlier_run(tmp_path, monkeypatch):
    create_clips(tmp_path, 0, 29)
    recorder = EvidenceRecorder(tmp_path, StorageConfig())
    recorder._write_future.result()
    stepped_time = time.time() + 2 * DAY_S
    monkeypatch.setattr(time, "time", lambda: stepped_time)
    recorder.close(60)
    EvidenceRecorder(tmp_path, StorageConfig()).close(60)
    assert list_clips(tmp_path) == [0, 29]
