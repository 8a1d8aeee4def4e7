"""Soak and stress tests of the daemon. Each prints its measurements, and fails if a limit is exceeded.

python -m benchmarks.soak kills [--kills 200] [--seed 0]
python -m benchmarks.soak days [--days 7] [--microphones 2]
python -m benchmarks.soak bursts DATA [--seeds 3]
python -m benchmarks.soak load [--machines 1,4,16,64] [--per-card 4] [--seconds 60]
"""

import argparse
import random
import statistics
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import psutil

from edge_asd.audio import RATE_HZ
from edge_asd.audio.files import find_audio, read
from edge_asd.config.load import load_config
from edge_asd.control.transfer import calibrate_files
from edge_asd.errors import EdgeAsdError
from edge_asd.messages import Event, Score
from edge_asd.models.loader import load_model
from edge_asd.store.banks import BankStore
from tests.fixtures import pump
from tests.fixtures.broker import Broker, wait_until
from tests.fixtures.daemon import DaemonProcess, write_audio
from tests.fixtures.sound_cards import FifoCard, VirtualSoundCards

PUMP_CONFIG = {"id": "pump", "device": "vmic", "far_channel": 1}


@contextmanager
def start_environment(
    work_directory: Path, **settings: Any
) -> Iterator[tuple[DaemonProcess, Broker, VirtualSoundCards]]:
    work_directory.mkdir()
    with Broker(work_directory) as broker, VirtualSoundCards(work_directory) as cards:
        daemon = DaemonProcess(
            work_directory, cards.env, mqtt={"host": "127.0.0.1", "port": broker.port}, **settings
        )
        try:
            yield daemon, broker, cards
        finally:
            if daemon.process:
                daemon.kill()


def measure_size_mb(path: Path) -> float:
    total = 0
    for file in [path, *path.rglob("*")]:
        with suppress(FileNotFoundError):
            total += file.stat().st_size * file.is_file()
    return total / 1e6


class FaultPlayer(threading.Thread):
    """Plays a fault until the daemon has an open event, then normal audio until it has none, repeatedly."""

    def __init__(self, daemon: DaemonProcess, card: FifoCard) -> None:
        super().__init__(daemon=True)
        self.fault_count, self.should_continue = 0, True
        self._daemon, self._card = daemon, card

    def run(self) -> None:
        faulty, normal = pump.generate_faulty(), pump.generate_running()
        while self.should_continue:
            self.fault_count += 1
            for audio, is_open in (faulty, True), (normal, False):
                self._card.play_audio(audio, speed=40, loop=True)
                while self.has_open_event() != is_open:
                    time.sleep(0.1)

    def has_open_event(self) -> bool:
        return any(event.end is None for event in self._daemon.history.list_events(limit=1))


def run_kills(work_directory: Path, options: argparse.Namespace) -> bool:
    """Every third SIGKILL is sent during a calibration, and half of those while it writes the bank."""
    rng = random.Random(options.seed)
    fingerprint = load_model().fingerprint
    bank = pump.calibrate_bank(work_directory)
    calibration_paths = [
        write_audio(work_directory / f"calibration-{index}.wav", pump.generate_running(61, seed=10 + index))
        for index in range(4)
    ]
    counts = dict.fromkeys(("in an alarm", "in a calibration", "broker restarts", "unreadable banks"), 0)
    learner = PUMP_CONFIG | {"id": "learner", "alarm": {"on_delay_s": 86_400}}  # Recalibrated; never alarms.
    environment = start_environment(work_directory / "daemon", machines=[PUMP_CONFIG, learner])
    with environment as (daemon, broker, cards):
        daemon.copy_bank(bank, "pump", "learner")
        store = BankStore(daemon.state_dir, "learner")
        config = load_config(daemon.config_path, machine="learner")
        subscriber = broker.subscribe("edge-asd/+/pump/event")
        player = FaultPlayer(daemon, cards.add_card("vmic"))
        player.start()

        def run_calibration() -> None:
            with suppress(EdgeAsdError):
                calibrate_files(config, rng.sample(calibration_paths, rng.randint(1, 3)), replace=True)

        for number in range(options.kills):
            daemon.log_path.write_text("")
            daemon.start().wait_for_log("pump: health ok", timeout_s=600)
            if broker_down := rng.random() < 0.5:
                time.sleep(rng.uniform(0, 0.5))
                broker.stop()
            calibration_thread = threading.Thread(target=run_calibration)
            if number % 3 == 0:
                calibration_thread.start()
            if number % 6 == 0:
                fit_directory = store.directory / "fits"
                initial_fits = set(fit_directory.iterdir())
                while calibration_thread.is_alive() and set(fit_directory.iterdir()) <= initial_fits:
                    time.sleep(0.0005)
                time.sleep(rng.uniform(0, 0.03))
            else:
                time.sleep(rng.uniform(0, 1.5))
            counts["in a calibration"] += calibration_thread.is_alive()
            daemon.kill()
            counts["in an alarm"] += player.has_open_event()
            if number % 3 == 0:
                calibration_thread.join()
            if broker_down:
                broker.start()
                counts["broker restarts"] += 1
            all_readable = len(store.list_versions()) == len(store.list_version_numbers())
            counts["unreadable banks"] += not (
                all_readable and store.load_fit(store.read_current_version().recordings, fingerprint)
            )

        player.should_continue = False
        daemon.start()
        wait_until(lambda: not player.is_alive(), 600)
        last_seq = daemon.history.get_value("event_seq")
        subscriber.wait_for_payload("/event", seq=last_seq)
        received = subscriber.get_payloads("/event")
        version_count = store.read_current_version().number

    first_by_seq = {payload["seq"]: payload for payload in reversed(received)}
    seq_order = list(dict.fromkeys(payload["seq"] for payload in received))
    cleared = {payload["id"] for payload in received if payload["change"] == "cleared"}
    print(f"{options.kills} kills; " + ", ".join(f"{name}: {count}" for name, count in counts.items()))
    print(
        f"{player.fault_count} faults played, {len(cleared)} events received until cleared, "
        f"{version_count} bank versions"
    )
    lost_count, duplicate_count = last_seq - len(first_by_seq), len(received) - len(first_by_seq)
    print(f"{last_seq} event messages: {lost_count} lost, {duplicate_count} repeated")
    return (
        seq_order == list(range(1, last_seq + 1))
        and all(payload == first_by_seq[payload["seq"]] for payload in received)
        and len(cleared) == len({payload["id"] for payload in received}) == player.fault_count
        and not counts["unreadable banks"]
    )


def run_days(work_directory: Path, options: argparse.Namespace) -> bool:
    """Each hour has 50 minutes of running, a fault of two, and a stop of eight."""
    segments = [pump.generate_running(600, seed) for seed in range(11, 16)] + [
        pump.generate_faulty(120),
        pump.generate_stopped(480),
    ]
    hour_paths = [
        write_audio(work_directory / f"{index}.wav", segment[:, : options.microphones])
        for index, segment in enumerate(segments)
    ]
    del segments
    hours, evidence_max_mb, samples = round(options.days * 24), 50, []
    with start_environment(
        work_directory / "daemon", machines=[PUMP_CONFIG], storage={"evidence_max_mb": evidence_max_mb}
    ) as (daemon, broker, _):
        daemon.copy_bank(pump.calibrate_bank(work_directory, 600, options.microphones), "pump")
        subscriber, start_s = broker.subscribe("edge-asd/+/+/event"), time.time()
        process = psutil.Process(daemon.start("--publish", "--input", *hour_paths * hours).process.pid)
        with suppress(psutil.NoSuchProcess):
            while daemon.process.poll() is None:
                time.sleep(1)
                elapsed_h = ((daemon.history.get_value("replay-end") or start_s) - start_s) / 3600
                memory = process.memory_full_info()
                descriptor_count = process.num_fds()
                cpu_s = sum(process.cpu_times()[:2])
                # PSS changes whenever another process maps the same libraries. The heap is private.
                heap_mb = (memory.rss - memory.shared) / 1e6
                disk_mb = measure_size_mb(daemon.state_dir / "evidence")
                if 0 < elapsed_h < hours:
                    history_mb = measure_size_mb(daemon.history.path)
                    samples.append(
                        (elapsed_h, heap_mb, memory.pss / 1e6, descriptor_count, disk_mb, history_mb)
                    )
        status = daemon.process.wait()
        cleared = sum(event["change"] == "cleared" for event in subscriber.get_payloads("/event"))
        log_lines = daemon.log_path.read_text().count("\n")

    table = np.array(samples)
    print("to hour   heap MB   PSS MB   open files   evidence MB   history MB   (medians; disk maxima)")
    periods = [table[(table[:, 0] * 7 // hours) == period] for period in range(7)]
    rows = [[*np.median(period[:, 1:4], axis=0), *period[:, 4:].max(axis=0)] for period in periods]
    for period, row in enumerate(rows, 1):
        print("{:7.0f} {:9.1f} {:8.1f} {:12.0f} {:13.1f} {:12.1f}".format(period * hours / 7, *row))
    print(f"Highest PSS {table[:, 2].max():.0f} MB; {cpu_s / hours / 3.6:.2f} ms of CPU per second of audio")
    print(f"{hours} faults played, {cleared} events received until cleared, {log_lines} lines of log")
    is_stable = rows[-1][0] - rows[1][0] < 3 and rows[-1][2] <= rows[1][2] + 1
    return (
        status == 0
        and is_stable
        and table[:, 2].max() < 150
        and table[:, 4].max() <= evidence_max_mb
        and cleared == hours
    )


def add_noise_bursts(
    audio: np.ndarray, noises: list[Path], rms: float, rng: np.random.Generator
) -> np.ndarray:
    """Add 1 to 3 s of a real noise, 10 dB above `rms`, every 40 s."""
    audio = audio.copy()
    for start in range(int(rng.uniform(0, 40) * RATE_HZ), len(audio) - 3 * RATE_HZ, 40 * RATE_HZ):
        burst = read(noises[rng.integers(len(noises))], 1)[: int(rng.uniform(1, 3) * RATE_HZ)]
        audio[start : start + len(burst)] += burst * (rms * 10 ** (10 / 20) / burst.std())
    return audio


def run_bursts(work_directory: Path, options: argparse.Namespace) -> bool:
    calibration, normal, fault = (
        read(options.data / f"stream/gear_{name}.flac") for name in ("calibration", "normal", "fault")
    )
    noises, rms, passed = find_audio([options.data / "noise"]), float(normal.std()), True
    print("calibration   seed   events in normal audio   alarms in normal audio   fault detected after")
    for noisy in False, True:
        for seed in range(options.seeds):
            rng = np.random.default_rng(seed)
            audio = add_noise_bursts(np.concatenate([normal, fault]), noises, rms, rng)
            with start_environment(work_directory / f"daemon-{noisy}-{seed}") as (daemon, broker, _):
                calibration_audio = add_noise_bursts(calibration, noises, rms, rng) if noisy else calibration
                daemon.run_command(
                    "calibrate", "normal", write_audio(work_directory / "calibration.wav", calibration_audio)
                )
                subscriber = broker.subscribe()
                daemon.run_command(
                    "run", "--publish", "--input", write_audio(work_directory / "audio.wav", audio)
                )
                subscriber.wait_for_payload("/online", online=False)
            onset = Score(**subscriber.get_payloads("/score")[0]).time - 10 + len(normal) / RATE_HZ
            events = [Event(**payload) for payload in subscriber.get_payloads("/event")]
            events_before_onset = [event for event in events if event.time <= onset]
            alarms = len({event.id for event in events_before_onset if event.active})
            detection_delay_s = min(
                (event.time - onset for event in events if event.active and event.time > onset),
                default=np.inf,
            )
            kind = "with bursts" if noisy else "clean"
            event_count = len({event.id for event in events_before_onset})
            print(f"{kind:11} {seed:6} {event_count:24} {alarms:24} {detection_delay_s:20.0f} s", flush=True)
            passed &= not alarms and detection_delay_s <= 30
    return passed


def run_load(work_directory: Path, options: argparse.Namespace) -> bool:
    """Two-microphone machines in real time, on cards at 48 kHz, each with a bank from 30 minutes."""
    bank, audio, passed = pump.calibrate_bank(work_directory, 1800), pump.generate_running(20), True
    print("machines   cards   % of one core   of it capture   ms per machine   PSS MB   scores received")
    for machine_count in map(int, options.machines.split(",")):
        per_card = min(machine_count, options.per_card)
        machines = [
            {
                "id": f"m{index}",
                "device": f"card{index // per_card}",
                "close_channel": (close := index % per_card * 2),
            }
            | {"far_channel": close + 1}
            for index in range(machine_count)
        ]
        environment = start_environment(work_directory / f"daemon-{machine_count}", machines=machines)
        with environment as (daemon, broker, cards):
            daemon.copy_bank(bank, *(machine["id"] for machine in machines))
            fifo_cards = [
                cards.add_card(name, 2 * per_card, 48_000)
                for name in {machine["device"] for machine in machines}
            ]
            subscriber = broker.subscribe("edge-asd/+/+/score")
            daemon.start()
            daemon.wait_for_log("bank version", machine_count)
            for card in fifo_cards:
                card.play_audio(np.tile(audio, per_card), speed=1, loop=True)
            wait_until(
                lambda: (
                    all(status["health"]["ok"] for status in daemon.get_status().values()) or time.sleep(1)
                ),
                180,
            )
            time.sleep(25)  # Until the evidence pre-roll buffer is full.
            processes, initial_count = daemon.list_processes(), len(subscriber.messages)
            initial_cpu_s, start_s = [sum(process.cpu_times()[:2]) for process in processes], time.monotonic()
            pss_mb = statistics.median(
                (time.sleep(options.seconds / 5), daemon.measure_pss_mb())[1] for _ in range(5)
            )
            final_cpu_s = np.array([sum(process.cpu_times()[:2]) for process in processes])
            elapsed_s = time.monotonic() - start_s
            core_fractions = (final_cpu_s - initial_cpu_s) / elapsed_s
            received_fraction = (len(subscriber.messages) - initial_count) / machine_count / elapsed_s
        print(
            f"{machine_count:8} {len(fifo_cards):7} {100 * core_fractions.sum():15.1f} "
            f"{100 * core_fractions[1:].sum():15.1f} {1000 * core_fractions.sum() / machine_count:16.2f} "
            f"{pss_mb:8.0f} {received_fraction:17.0%}",
            flush=True,
        )
        passed &= received_fraction > 0.95 and (
            machine_count > 16
            or (core_fractions.sum() <= 0.1 and pss_mb <= (150 if machine_count == 1 else 400))
        )
    return passed


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = parser.add_subparsers(dest="test", required=True)
    tests = {"kills": run_kills, "days": run_days, "bursts": run_bursts, "load": run_load}
    parsers = {name: commands.add_parser(name, description=test.__doc__) for name, test in tests.items()}
    parsers["kills"].add_argument("--kills", type=int, default=200)
    parsers["kills"].add_argument("--seed", type=int, default=0)
    parsers["days"].add_argument("--days", type=float, default=7)
    parsers["days"].add_argument("--microphones", type=int, choices=(1, 2), default=2)
    parsers["bursts"].add_argument("data", type=Path, help="the directory of recordings")
    parsers["bursts"].add_argument("--seeds", type=int, default=3)
    parsers["load"].add_argument("--machines", default="1,4,16,64")
    parsers["load"].add_argument("--per-card", type=int, default=4)
    parsers["load"].add_argument("--seconds", type=float, default=60)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as work_directory:
        passed = tests[options.test](Path(work_directory), options)
    print("PASSED" if passed else "FAILED")
    sys.exit(not passed)


if __name__ == "__main__":
    main()
