"""Runs `demo --web`: the daemon on simulated audio in this process, and the console in a child process."""

import logging
import secrets
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import soundfile
import yaml

from edge_asd.audio import RATE_HZ
from edge_asd.config.load import load_config
from edge_asd.config.schema import WebConfig
from edge_asd.control.transfer import calibrate_files
from edge_asd.daemon.core import AudioChunk, Daemon
from edge_asd.errors import EdgeAsdError
from edge_asd.monitor.timestamp import Timestamp
from edge_asd_calibration.demo.plant import HISTORY_DAYS, MACHINES, AudioSimulator
from edge_asd_calibration.demo.plant_history import write_plant_history
from edge_asd_calibration.web.listener import open_listener
from edge_asd_calibration.web.users import ROLES, UserStore

FAULT_DELAY_S = 30
_CALIBRATION_S = 180
_WARM_UP_S = 15  # Processed at once, so that the first page already shows scores.


def run_plant_demo(directory: Path, port: int | None, print_line: Callable[[str], None]) -> None:
    """Run until SIGINT or SIGTERM."""
    web = WebConfig(port=port) if port else WebConfig()
    open_listener(web).close()  # Reports a port that is in use before the simulation takes its time.
    logging.getLogger("edge_asd").setLevel(logging.ERROR)
    for signal_number in signal.SIGINT, signal.SIGTERM, signal.SIGHUP:
        signal.signal(signal_number, signal.default_int_handler)
    with suppress(KeyboardInterrupt):
        print_line(f"Simulating a plant of {len(MACHINES)} machines, with {HISTORY_DAYS} days of history.")
        config = load_config(config_path := _write_config(directory, web.port))
        _calibrate_machines(config_path)
        write_plant_history(config, time.time() - _WARM_UP_S)
        passwords = {role: secrets.token_hex(6) for role in ROLES}
        for role, password in passwords.items():
            UserStore(config.state_dir).add_user(role, role, password)
        with Daemon(config, _read_clock) as daemon:
            daemon.load_model_and_banks()
            simulators = [AudioSimulator(machine, first_seed=1000) for machine in MACHINES]
            for age_s in range(_WARM_UP_S, 0, -1):
                _process_second(daemon, simulators, age_s)
            with _start_console(config_path, web) as console:
                print_line(f"\nOpen {web.display_url} and sign in as one of:")
                for role in reversed(ROLES):
                    print_line(f"  name {role:<9} password {passwords[role]}")
                print_line(
                    f"\nA bearing of pump-1 begins to fail in {FAULT_DELAY_S} s. Ctrl-C ends the demo."
                )
                _run_in_real_time(daemon, simulators, console)


def _read_clock(age_s: float = 0) -> Timestamp:
    return Timestamp(time.time() - age_s, time.monotonic() - age_s)


def _write_config(directory: Path, port: int) -> Path:
    machines = [
        {"id": item.id, "display_name": item.display_name, "location": item.location}
        | {"close_channel": 2 * index, "far_channel": 2 * index + 1}
        for index, item in enumerate(MACHINES)
    ]
    directory.mkdir(parents=True, exist_ok=True)
    path = directory / "config.yaml"
    path.write_text(yaml.safe_dump({"box": "demo", "web": {"port": port}, "machines": machines}))
    return path


def _calibrate_machines(config_path: Path) -> None:
    for machine in MACHINES:
        simulator, path = AudioSimulator(machine, first_seed=1), config_path.with_name(f"{machine.id}.wav")
        soundfile.write(
            path, np.concatenate([simulator.read_chunk() for _ in range(_CALIBRATION_S)]), RATE_HZ
        )
        calibrate_files(load_config(config_path, machine=machine.id), [path])


@contextmanager
def _start_console(config_path: Path, web: WebConfig) -> Iterator[subprocess.Popen[bytes]]:
    """Yield the process once it listens, or has exited."""
    command = [sys.executable, "-m", "edge_asd", "web", "--config", str(config_path), "--quiet"]
    with subprocess.Popen(command) as console:
        try:
            while console.poll() is None and not _is_listening(web):
                time.sleep(0.1)
            yield console
        finally:
            console.terminate()


def _is_listening(web: WebConfig) -> bool:
    with socket.socket() as client:
        return client.connect_ex((web.host, web.port)) == 0


def _process_second(daemon: Daemon, simulators: list[AudioSimulator], age_s: float = 0) -> None:
    now = _read_clock(age_s)
    daemon.process_chunks([AudioChunk(item.machine.id, item.read_chunk(), now) for item in simulators])


def _run_in_real_time(
    daemon: Daemon, simulators: list[AudioSimulator], console: subprocess.Popen[bytes]
) -> None:
    """The live fault lasts until an event of its machine is resolved with a repair."""
    start, start_s, elapsed_s = time.time(), time.monotonic(), 0
    while console.poll() is None:
        for simulator in simulators:
            if elapsed_s == FAULT_DELAY_S:
                simulator.fault = simulator.machine.live_fault
            elif simulator.fault and daemon.history_writer.list_repairs(simulator.machine.id, start):
                simulator.fault = None
        _process_second(daemon, simulators)
        elapsed_s += 1
        time.sleep(max(0, start_s + elapsed_s - time.monotonic()))
    raise EdgeAsdError(f"The console exited with status {console.returncode}.")
