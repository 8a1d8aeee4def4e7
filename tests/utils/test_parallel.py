import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress

import psutil
import pytest

from edge_asd.errors import EdgeAsdError, InputError
from edge_asd.utils import parallel
from edge_asd.utils.parallel import get_core_count, parallel_flat_map, parallel_map, prefetch_items
from tests.fixtures.broker import wait_until

UNGUARDED_SCRIPT = """
import os, time
from edge_asd.utils import parallel
parallel.WORKER_START_DELAY_S = 0
print("started", flush=True)
try:
    for pid in parallel.parallel_map(lambda delay_s: time.sleep(delay_s) or os.getpid(), [0, 999, 999], 2):
        print(pid, flush=True)
except KeyboardInterrupt:
    pass
"""


@pytest.fixture
def workers_only(monkeypatch):
    monkeypatch.setattr(parallel, "WORKER_START_DELAY_S", 0)


def is_running(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def test_results_are_ordered_regardless_of_completion_order(workers_only):
    def generate_results(index):
        time.sleep(0.02 * (index % 3 == 0))
        yield from [(index, os.getpid())] * 2

    indices, pids = zip(*parallel_flat_map(generate_results, range(30), max_workers=2), strict=True)
    assert list(indices) == sorted([*range(30)] * 2)
    assert os.getpid() not in pids


def test_short_job_starts_no_worker(monkeypatch):
    monkeypatch.setattr(parallel, "WORKER_START_DELAY_S", 999)
    children = set(psutil.Process().children())
    results = parallel_map(lambda _: (os.getpid(), get_core_count()), range(4), max_workers=2)
    assert next(results) == (os.getpid(), 1)
    assert set(psutil.Process().children()) <= children
    assert list(results) == [(os.getpid(), 1)] * 3


def test_workers_take_over_while_the_caller_computes_an_item(tmp_path):
    def compute_item(index):
        deadline_s = time.monotonic() + 60
        while index == 0 and not (tmp_path / "1").exists() and time.monotonic() < deadline_s:
            time.sleep(0.01)
        (tmp_path / str(index)).touch()
        return index, os.getpid()

    indices, pids = zip(*parallel_map(compute_item, range(20), max_workers=2), strict=True)
    assert list(indices) == list(range(20))
    assert os.getpid() not in pids[1:]


def test_function_is_unpickled_once_per_worker(workers_only):
    calls = []
    results = list(parallel_map(lambda item: calls.append(item) or (os.getpid(), len(calls)), range(20), 2))
    assert sum(dict(results).values()) == 20


def test_unpicklable_function_fails_in_a_short_job():
    lock = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        list(parallel_map(lambda _: lock.locked(), range(2), max_workers=2))


def test_worker_exception_keeps_its_type_and_attributes(workers_only):
    def raise_error(_):
        raise InputError("a.wav is empty", remedy="Record it again.")

    with pytest.raises(InputError, match=r"^a\.wav is empty\. Record it again\.$") as error:
        list(parallel_map(raise_error, range(2), max_workers=2))
    assert (error.value.problem, error.value.remedy) == ("a.wav is empty", "Record it again.")


def test_killed_worker_raises_an_error(workers_only):
    with pytest.raises(EdgeAsdError, match="killed"):
        list(parallel_map(lambda _: os.kill(os.getpid(), signal.SIGKILL), range(4), max_workers=2))


def test_workers_exit_when_the_iterator_is_closed(workers_only):
    children = set(multiprocessing.active_children())
    results = parallel_map(time.sleep, [0, 999, 999, 999], max_workers=2)
    next(results)
    assert len(set(multiprocessing.active_children()) - children) == 2
    results.close()
    assert set(multiprocessing.active_children()) <= children


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_unguarded_script_runs_once_and_its_workers_exit_with_it(tmp_path, signal_number):
    (script := tmp_path / "script.py").write_text(UNGUARDED_SCRIPT)
    with subprocess.Popen(
        [sys.executable, script],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            assert process.stdout.readline() == "started\n"
            worker_pid = int(process.stdout.readline())
            children = psutil.Process(process.pid).children()
            assert worker_pid in [child.pid for child in children]
            # A terminal sends Ctrl-C to the whole process group.
            (os.killpg if signal_number == signal.SIGINT else os.kill)(process.pid, signal_number)
            stdout, stderr = process.communicate(timeout=60)
        finally:
            process.kill()
    wait_until(lambda: not any(map(is_running, children)))
    assert stdout == ""
    assert "Traceback" not in stderr


def test_prefetch_yields_all_items_before_an_error():
    def generate_blocks():
        yield from (1, 2)
        raise InputError("truncated")

    blocks = []
    with pytest.raises(InputError):
        blocks.extend(prefetch_items(generate_blocks()))
    assert blocks == [1, 2]
