"""Writes the simulated plant's past. The daemon raises the events, and the trends between them are drawn."""

import sqlite3
from contextlib import closing

import numpy as np

from edge_asd.config.schema import Config
from edge_asd.control.client import send_command
from edge_asd.daemon.core import AudioChunk, Daemon
from edge_asd.messages import BAND_FIELDS, Health
from edge_asd.monitor.timestamp import Timestamp
from edge_asd.store.conditions import CONDITION_RESOLUTIONS_S, VALUE_FIELDS
from edge_asd.store.history import History
from edge_asd.store.history_schema import RESOLUTIONS_S
from edge_asd.store.history_writer import MINUTE_RETENTION_S, SECOND_RETENTION_S
from edge_asd_calibration.demo.plant import HISTORY_DAYS, MACHINES, AudioSimulator, PastFault, PlantMachine

_DAY_S = 86_400
_FAULT_START_S, _FAULT_END_S, _EPISODE_S = 25, 70, 120
_WEAR_TIME_CONSTANT_S = 4 * _DAY_S
_OPERATOR = "operator (web)"


def write_plant_history(config: Config, now: float) -> None:
    for machine in MACHINES:
        for fault in machine.past_faults:
            _run_episode(config, machine, fault, now - fault.age_days * _DAY_S)
    with closing(sqlite3.connect(History(config.state_dir).path)) as db, db:
        db.execute("DELETE FROM health")  # The starts and stops of the episodes' daemons.
        for machine in MACHINES:
            start = now - HISTORY_DAYS * _DAY_S
            health = Health(machine=machine.id, time=start, ok=True, status="ok", reason="listening")
            db.execute("INSERT INTO health VALUES (?, ?, ?)", (machine.id, start, health.model_dump_json()))
            db.execute("INSERT OR IGNORE INTO machines VALUES (?)", (machine.id,))
        _insert_trends(db, now)


def _run_episode(config: Config, machine: PlantMachine, fault: PastFault, start: float) -> None:
    """Run the daemon on a short fault, at full speed and with its clock in the past."""
    elapsed_s, simulator = 0, AudioSimulator(machine, first_seed=100)

    def read_clock() -> Timestamp:
        return Timestamp(start + elapsed_s, elapsed_s)

    machine_configs = tuple(item for item in config.machines if item.id == machine.id)
    with Daemon(config.model_copy(update={"machines": machine_configs}), read_clock) as daemon:
        daemon.load_model_and_banks()
        for elapsed_s in range(_EPISODE_S):
            simulator.fault = fault.kind if _FAULT_START_S <= elapsed_s < _FAULT_END_S else None
            daemon.process_chunks([AudioChunk(machine.id, simulator.read_chunk(), read_clock())])
        if fault.action:
            elapsed_s += 1800
            findings = {"cause": fault.cause, "action": fault.action, "note": fault.note, "by": _OPERATOR}
            for event in daemon.history_writer.list_events(machine.id, start):
                send_command(config.state_dir, {"command": "resolve", "event_id": event.id, **findings})


def _insert_trends(db: sqlite3.Connection, now: float) -> None:
    """Insert rows directly: the writer would take minutes to downsample weeks of scores."""
    rng = np.random.default_rng(0)
    ages_s = {1: SECOND_RETENTION_S, 60: MINUTE_RETENTION_S, 600: HISTORY_DAYS * _DAY_S}
    for table, resolutions_s in ("scores", RESOLUTIONS_S), ("conditions", CONDITION_RESOLUTIONS_S):
        end = int(now)
        for step_s in resolutions_s:
            times = np.arange(start := int(now - ages_s[step_s]) // 600 * 600, end, step_s)
            build_columns = _build_score_columns if table == "scores" else _build_condition_columns
            rows = [
                (machine.id, *values)
                for machine in MACHINES
                for values in zip(
                    *(
                        column.tolist()
                        for column in (times, *build_columns(machine, times, step_s, now, rng))
                    ),
                    strict=True,
                )
            ]
            rows.sort(key=lambda row: row[1])
            db.executemany(f"INSERT INTO {table}_{step_s} VALUES ({', '.join('?' * len(rows[0]))})", rows)
            end = start


def _compute_wear(machine: PlantMachine, times: np.ndarray, now: float) -> np.ndarray:
    """Return 0 to 1: it rises towards each bearing fault, and falls to 0 at the repair."""
    wear = np.zeros(len(times))
    for fault in machine.past_faults:
        remaining_s = now - fault.age_days * _DAY_S - times
        wear += (
            (fault.kind == "bearing") * (remaining_s > 0) * np.exp(-abs(remaining_s) / _WEAR_TIME_CONSTANT_S)
        )
    return wear


def _compute_running_mask(machine: PlantMachine, times: np.ndarray, now: float) -> np.ndarray:
    """The shifts are relative to `now`, so that the machine is running when the demo starts."""
    return ((now - times) % _DAY_S < _DAY_S * 2 / 3) | (not machine.stops_at_night)


def _build_score_columns(
    machine: PlantMachine, times: np.ndarray, step_s: int, now: float, rng: np.random.Generator
) -> list[np.ndarray]:
    """SQLite stores NaN as NULL."""
    is_running = _compute_running_mask(machine, times, now)
    daily_cycle = 0.04 * np.sin(2 * np.pi * times / _DAY_S + machine.seed)
    mean = 0.05 + 0.55 * _compute_wear(machine, times, now) + daily_cycle + rng.normal(0, 0.02, len(times))
    mean[~is_running] = np.nan
    peak = mean + (step_s > 1) * rng.uniform(0.05, 0.12, len(times))
    return [np.full(len(times), step_s), step_s * ~is_running, step_s * is_running, step_s * mean, peak]


def _build_condition_columns(
    machine: PlantMachine, times: np.ndarray, step_s: int, now: float, rng: np.random.Generator
) -> list[np.ndarray]:
    is_running, wear = _compute_running_mask(machine, times, now), _compute_wear(machine, times, now)
    daily_db = 0.3 * np.sin(2 * np.pi * times / _DAY_S + machine.seed)
    means = {
        "level_dbfs": daily_db + wear - 25.5,
        "level_db": daily_db + wear,
        "crest_factor": 4.2 + 1.5 * wear,
        "kurtosis": 3.1 + 2 * wear,
        **{field: daily_db + wear * 6 * min(1, center_hz / 4000) for center_hz, field in BAND_FIELDS.items()},
    }
    columns = {
        field: np.where(is_running, mean + rng.normal(0, 0.08, len(times)), np.nan).round(2)
        for field, mean in means.items()
    }
    # The daemon's counters start at 0 with the demo, and a counter must not decrease.
    columns |= {"measured_s": step_s * is_running, "run_hours": 0.0 * times, "starts": 0 * times}
    return [columns[field] for field in VALUE_FIELDS]
