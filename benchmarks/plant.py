"""The cost of publishing, history storage and `watch`, with a real Mosquitto broker.

python -m benchmarks.plant [outlets] [history] [watch]
"""

import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from edge_asd.config.schema import MqttConfig, StorageConfig
from edge_asd.publish.fleet import FleetMonitor
from edge_asd.publish.publisher import Publisher
from edge_asd.store.history import History
from edge_asd.store.history_writer import FLUSH_INTERVAL_S, HistoryWriter
from tests.fixtures.broker import Broker, find_free_port
from tests.fixtures.fleet import SimulatedFleet
from tests.fixtures.payloads import make_config, make_score, publish_initial_state, publish_payloads

MACHINES = [f"pump-{number}" for number in range(16)]


def benchmark_outlets(directory: Path, duration_s: int = 300) -> None:
    """Sixteen machines. Each second's scores are delivered before the next are sent, as in a live run."""
    with Broker(directory) as broker:
        cases = {
            "history alone": {},
            "+ JSON": {"port": broker.port},
            "+ Sparkplug": {"port": broker.port, "sparkplug": True},
            "+ Prometheus": {"port": broker.port, "sparkplug": True, "metrics": {"port": find_free_port()}},
        }
        for name, settings in cases.items():
            config = make_config(directory / name, machines=MACHINES, **settings)
            with (
                HistoryWriter(config.state_dir, config.storage) as history_writer,
                Publisher(config, history_writer) as publisher,
            ):
                if settings:
                    publish_initial_state(publisher, MACHINES)
                scores = [
                    [make_score(offset_s / 1000, offset_s, machine) for machine in MACHINES]
                    for offset_s in range(duration_s)
                ]
                start_s = time.process_time()
                for offset_s, batch in enumerate(scores):
                    publish_payloads(publisher, *batch)
                    publisher.drain_outbox(10)
                    if offset_s % FLUSH_INTERVAL_S == 0:
                        history_writer.flush()
                core_fraction = (time.process_time() - start_s) / duration_s
            score_us = core_fraction / len(MACHINES) * 1e6
            print(f"{name:14} {score_us:4.0f} us a score, {core_fraction:.2%} of a core")


def benchmark_history(directory: Path) -> None:
    """One machine. The days before the last eight get a score every ten minutes, the stored resolution."""
    history_writer = HistoryWriter(directory, StorageConfig())
    for offset_s in [*range(-450 * 86400, 0, 600), *range(8 * 86400)]:
        history_writer.record_payload(make_score(offset_s % 997 / 1000, offset_s))
        if offset_s % 3600 == 0:
            history_writer.flush()
    written_bytes = psutil.Process().io_counters().write_chars
    for offset_s in range(8 * 86400, 9 * 86400):
        history_writer.record_payload(make_score(offset_s % 997 / 1000, offset_s))
        if offset_s % FLUSH_INTERVAL_S == 0:
            history_writer.flush()
    written_bytes = psutil.Process().io_counters().write_chars - written_bytes
    start_s = time.process_time()
    points = History(directory).get_trend("pump")
    days = (points[-1].time - points[0].time) / 86400
    print(f"history: {history_writer.path.stat().st_size / 1e6:.1f} MB for {days:.0f} days")
    print(f"written: {written_bytes / 1e6:.0f} MB a day")
    print(f"trend: {len(points)} points in {time.process_time() - start_s:.2f} s of CPU")


def benchmark_watch(directory: Path) -> None:
    for machine_count in (100, 1000, 10_000):
        with Broker(directory, "max_queued_messages 1000", persistent=False) as broker:
            simulated_fleet = SimulatedFleet(broker.port, machine_count)
            command = [sys.executable, "-m", "edge_asd", "watch", "--host=127.0.0.1", f"--port={broker.port}"]
            start_s, initial_cpu_s = time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
            lines = subprocess.run(command, capture_output=True, check=True).stdout.splitlines()
            wall_s = time.monotonic() - start_s
            cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - initial_cpu_s
            with FleetMonitor(MqttConfig(host="127.0.0.1", port=broker.port)) as fleet:
                fleet.receive_messages(0)
                live_s = 0.0
                for second in range(5):
                    simulated_fleet.publish_scores(second)
                    start_s = time.process_time()
                    fleet.receive_messages(1)
                    fleet.get_rows()
                    live_s += (time.process_time() - start_s) / 5
            print(
                f"watch: {len(lines) - 2} of {machine_count} listed in {wall_s:.1f} s "
                f"({cpu_s:.1f} s of CPU); following their scores takes {live_s:.0%} of a core"
            )


if __name__ == "__main__":
    benchmarks = {"outlets": benchmark_outlets, "history": benchmark_history, "watch": benchmark_watch}
    for name in sys.argv[1:] or benchmarks:
        with TemporaryDirectory() as temporary_directory:
            benchmarks[name](Path(temporary_directory))
