"""The web console with 64 machines and 400 days of history: response times, and its cost to the daemon.

python -m benchmarks.console [DIRECTORY]    DIRECTORY keeps the history (1.1 GB) for the next run
"""

import os
import sqlite3
import statistics
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from edge_asd.config.schema import StorageConfig
from edge_asd.messages import Event, Health, format_utc
from edge_asd.store.conditions import INDICATOR_FIELDS
from edge_asd.store.history_writer import (
    MAX_ROWS_BY_TABLE,
    MINUTE_RETENTION_S,
    SECOND_RETENTION_S,
    HistoryWriter,
)
from tests.fixtures import pump
from tests.fixtures.broker import wait_until
from tests.fixtures.console import ConsoleClient, add_users, start_process
from tests.fixtures.daemon import DaemonProcess
from tests.fixtures.sound_cards import VirtualSoundCards

MACHINES = [f"machine-{number:02}" for number in range(64)]
DAY_S, HISTORY_DAYS = 86_400, 400
BROWSER_COUNT, LOAD_DURATION_S = 10, 40


def write_history(state_dir: Path, now: int) -> None:
    """Fill every table to its limit, with the machines' rows interleaved as the daemon stores them."""
    start = now - HISTORY_DAYS * DAY_S
    with HistoryWriter(state_dir, StorageConfig()) as writer:
        for index in range(count := MAX_ROWS_BY_TABLE["events"]):
            event_time = start + (now - start) * index / count
            fields = {"machine": MACHINES[index % len(MACHINES)], "time": event_time}
            description = "impacts at 87 Hz, new, in 2-4 kHz (+11 dB); level +6 dB"
            span = {"start": event_time, "end": event_time + 90, "description": description}
            writer.record_payload(Event(id=str(index), change="cleared", level="alarm", **span, **fields))
            writer.record_payload(Health(ok=False, status="failure", reason="no sound arrives", **fields))
            writer.record_payload(
                Health(ok=True, status="ok", reason="listening", **fields | {"time": event_time + 60})
            )
    minute_start, second_start = now - MINUTE_RETENTION_S, now - SECOND_RETENTION_S
    score_columns = ":step, 0, :step, :step * (random() % 100) / 500.0, abs(random() % 100) / 200.0"
    condition_columns = ":step, time / 3600.0, 1" + ", random() % 300 / 100.0" * len(INDICATOR_FIELDS)
    with closing(sqlite3.connect(writer.path)) as db, db:
        for table, columns, step_s, first, last in (
            ("scores", score_columns, 600, start, minute_start),
            ("scores", score_columns, 60, minute_start, second_start),
            ("scores", score_columns, 1, second_start, now),
            ("conditions", condition_columns, 600, start, minute_start),
            ("conditions", condition_columns, 60, minute_start, now),
        ):
            db.execute(
                f"""WITH RECURSIVE times(time) AS (SELECT :first / :step * :step UNION ALL
                    SELECT time + :step FROM times WHERE time + :step < :last)
                    INSERT INTO {table}_{step_s} SELECT id, time, {columns} FROM times CROSS JOIN machines""",
                {"step": step_s, "first": first, "last": last},
            )


def measure_responses(client: ConsoleClient, console: psutil.Process) -> None:
    """Each repetition reads another machine. On a busy computer, the CPU time is the better estimate."""
    ranges_s = {"10 min": 600, "24 h": DAY_S, "30 d": 30 * DAY_S, "400 d": HISTORY_DAYS * DAY_S}
    paths = {
        "machines": "/api/machines",
        "sparklines": "/api/sparklines",
        **{
            f"trend of {name}": f"/api/machines/{{}}/trend?since={format_utc(time.time() - range_s)}"
            for name, range_s in ranges_s.items()
        },
        "events": "/api/events",
        "events, searched": "/api/events?search=impacts&status=unresolved",
        "event": "/api/events/100",
        "bank": "/api/machines/{}/bank",
    }
    print(f"{'':18}median ms  maximum ms  mean CPU ms")
    for name, path in paths.items():
        durations_ms, cpu_start_s = [], sum(console.cpu_times()[:2])
        for machine in MACHINES[:5]:
            start_s = time.perf_counter()
            client.get(path.format(machine)).raise_for_status()
            durations_ms.append(1000 * (time.perf_counter() - start_s))
        cpu_ms = 1000 * (sum(console.cpu_times()[:2]) - cpu_start_s) / len(durations_ms)
        print(f"{name:18}{statistics.median(durations_ms):9.0f}{max(durations_ms):12.0f}{cpu_ms:13.0f}")


def simulate_browser(client: ConsoleClient, machine: str) -> None:
    """Poll as a machine's page does. Every browser shows another machine, which is the worst case."""
    start_s = time.monotonic()
    for second in range(LOAD_DURATION_S):
        client.get_json(f"/api/machines/{machine}/live")
        if second % 2 == 0:
            client.get_json("/api/machines")
        if second % 30 == 0:
            client.get_json(f"/api/machines/{machine}/trend")
        time.sleep(max(0, start_s + second + 1 - time.monotonic()))


def measure_daemon_cost(daemon: DaemonProcess, clients: list[ConsoleClient]) -> None:
    """Each command has its own threads, so their cost is the CPU time outside the permanent threads."""
    process = psutil.Process(daemon.process.pid)
    permanent_ids = {thread.id for thread in process.threads()}

    def read_command_cpu_s() -> float:
        threads = [thread for thread in process.threads() if thread.id in permanent_ids]
        return sum(process.cpu_times()[:2]) - sum(thread.user_time + thread.system_time for thread in threads)

    start, cpu_start_s = time.time(), read_command_cpu_s()
    with ThreadPoolExecutor(len(clients)) as executor:
        list(executor.map(simulate_browser, clients, MACHINES))
    end, cpu_s = time.time(), read_command_cpu_s() - cpu_start_s
    print(f"{len(clients)} browsers cost the daemon {cpu_s / (end - start):.2%} of a core")
    time.sleep(3)
    daemon.stop()
    with closing(sqlite3.connect(daemon.history.path)) as db:
        query = "SELECT count(*) FROM scores_1 WHERE time >= ? AND time < ?"
        (score_count,) = db.execute(query, (int(start), int(end))).fetchone()
    changes = [
        change for machine in MACHINES for change in daemon.history.list_health_changes(machine, start, end)
    ]
    print(
        f"Scores per machine: {score_count / len(MACHINES):.1f} in {int(end) - int(start)} s. "
        f"Health reports of lag or dropouts: {sum(change.status != 'ok' for change in changes)}"
    )


def run_benchmark(directory: Path) -> None:
    machines = [{"id": machine, "device": "vmic", "far_channel": 1} for machine in MACHINES]
    with (
        TemporaryDirectory() as card_directory,
        VirtualSoundCards(Path(card_directory)) as cards,
        DaemonProcess(directory, cards.env, machines=machines) as daemon,
    ):
        if not daemon.state_dir.exists():
            daemon.copy_bank(pump.calibrate_bank(Path(card_directory)), *MACHINES)
            write_history(daemon.state_dir, int(time.time()))
            add_users(daemon.state_dir)
        print(f"History: {daemon.history.path.stat().st_size / 1e6:.0f} MB")
        cards.add_card("vmic").play_audio(pump.generate_running(120), speed=1, loop=True)
        daemon.start()
        with start_process("web", "--quiet", "--config", daemon.config_path) as (process, port):
            clients = [ConsoleClient(f"http://127.0.0.1:{port}", "viewer") for _ in range(BROWSER_COUNT)]
            wait_until(lambda: clients[0].get_json(f"/api/machines/{MACHINES[-1]}")["score"] is not None, 300)
            measure_responses(clients[0], console := psutil.Process(process.pid))
            for thread in console.threads():  # As the unit does.
                os.setpriority(os.PRIO_PROCESS, thread.id, 10)
            measure_daemon_cost(daemon, clients)
            print(f"The console uses {console.memory_info().rss / 1e6:.0f} MB")
        daemon.log_path.write_text("")  # DaemonProcess prints it on exit.


if __name__ == "__main__":
    with TemporaryDirectory() as default_directory:
        (selected_directory := Path(sys.argv[1] if sys.argv[1:] else default_directory)).mkdir(exist_ok=True)
        run_benchmark(selected_directory)
