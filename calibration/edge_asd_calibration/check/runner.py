"""Runs all checks and continues after a failure, so that one run reports every problem."""

import math
import os
import shutil
import time
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from edge_asd.audio import RATE_HZ, synthetic
from edge_asd.capture.cards import SHARED_MICROPHONE_REMEDY, describe_shared_microphones
from edge_asd.cli.results import RESPONSE_TIMEOUT_S
from edge_asd.config.schema import Config, MachineConfig
from edge_asd.control.client import get_status
from edge_asd.detector import Detector
from edge_asd.errors import DaemonNotRunningError, EdgeAsdError
from edge_asd.models.base import Model
from edge_asd.models.loader import open_model
from edge_asd.scoring.bank import Bank
from edge_asd.store.banks import BankStore
from edge_asd.store.versions import filter_by_kind, sum_duration_s
from edge_asd.utils.formatting import format_duration
from edge_asd_calibration.check.broker import check_broker
from edge_asd_calibration.check.capture import MachineCapture, start_capture_threads
from edge_asd_calibration.check.microphones import check_microphones
from edge_asd_calibration.check.result import CheckResult

_BENCHMARK_DURATION_S = 4
_MIN_FREE_BYTES = 500e6


def run_checks(
    config: Config, duration_s: int, on_update: Callable[[Sequence[MachineCapture]], None]
) -> list[CheckResult]:
    """Return all results. `on_update` is called several times per second during the capture."""
    daemon_running, state_result = _check_state_directory(config)
    captures = [MachineCapture(machine) for machine in config.machines]
    for thread in start_capture_threads(config, captures, duration_s, daemon_running):
        while thread.is_alive():
            on_update(captures)
            thread.join(0.2)
    model, model_result = _check_model(config)
    results = [model_result]
    if model and model.backend_warning:
        remedy = "Repair the GPU backend, or set backend: cpu."
        results.append(CheckResult("model", "warning", model.backend_warning, remedy))
    for warning in describe_shared_microphones(config.machines):
        results.append(CheckResult("config", "warning", warning, SHARED_MICROPHONE_REMEDY))
    for capture in captures:
        bank, bank_result = _check_bank(config, capture.machine, model)
        results += check_microphones(
            capture, bank, partial(_compute_median_score, model, bank, capture.machine)
        )
        results.append(bank_result)
    return [*results, state_result, *check_broker(config)]


def _check_state_directory(config: Config) -> tuple[bool, CheckResult]:
    """Return whether the daemon is running, and the result."""
    state_dir = config.state_dir
    try:
        get_status(state_dir, timeout_s=RESPONSE_TIMEOUT_S)
        daemon_running = True
    except DaemonNotRunningError:
        daemon_running = False
    except (EdgeAsdError, OSError) as error:
        return False, CheckResult("state", "failed", f"{state_dir} cannot be used", str(error))
    # Unlike Path.exists, os.path.exists does not raise PermissionError.
    existing_ancestor = next(filter(os.path.exists, (state_dir.absolute(), *state_dir.absolute().parents)))
    if not daemon_running and not os.access(existing_ancestor, os.W_OK):
        remedy = "Use sudo, start the service, or set another state_dir."
        return False, CheckResult("state", "failed", f"{state_dir} is not writable", remedy)
    free_bytes = shutil.disk_usage(existing_ancestor).free
    service_state = "running" if daemon_running else "not running"
    message = f"{state_dir} has {free_bytes / 1e9:.1f} GB free, and the service is {service_state}"
    if free_bytes < _MIN_FREE_BYTES:
        remedy = f"Free at least {_MIN_FREE_BYTES / 1e9:g} GB for history and calibration."
        return daemon_running, CheckResult("state", "warning", message, remedy)
    return daemon_running, CheckResult("state", "ok", message)


def _check_model(config: Config) -> tuple[Model | None, CheckResult]:
    """Return the model if it is usable, and a result with its real-time factor."""
    try:
        model = open_model(config)
    except (EdgeAsdError, OSError) as error:
        return None, CheckResult("model", "failed", "it cannot be loaded", str(error))
    machine_audio = synthetic.Machine().generate_audio(math.ceil(model.window_s) + _BENCHMARK_DURATION_S)
    audio = synthetic.simulate_two_microphones(machine_audio)[:, : model.manifest.channels]
    warmup_audio, timed_audio = np.split(audio, [-_BENCHMARK_DURATION_S * RATE_HZ])
    stream = model.create_stream(model.manifest.channels)
    model.push_blocks([(stream, warmup_audio)])
    start_s = time.perf_counter()
    outputs = [
        model.push_blocks([(stream, chunk)])[0] for chunk in np.split(timed_audio, _BENCHMARK_DURATION_S)
    ]
    machine_count = len(config.machines)
    real_time_factor = (time.perf_counter() - start_s) / _BENCHMARK_DURATION_S * machine_count
    label = f"{model.manifest.name} on {model.backend}"
    if not all(np.isfinite(view).all() for features in outputs for view in features.views.values()):
        return None, CheckResult("model", "failed", f"{label} outputs NaN or inf", "Export it again in FP32.")
    message = f"{label} takes {real_time_factor:.1%} of real time"
    if machine_count > 1:
        message += f" for {machine_count} machines"
    if real_time_factor > 1:
        return model, CheckResult(
            "model", "failed", message, "Use a smaller model, a GPU, or fewer machines."
        )
    return model, CheckResult("model", "ok", message)


def _check_bank(
    config: Config, machine: MachineConfig, model: Model | None
) -> tuple[Bank | None, CheckResult]:
    """Return the cached fit for `model` if there is one, and the result."""
    store = BankStore(config.state_dir, machine.id)
    try:
        version = store.read_current_version()
        bank = store.load_fit(version.recordings, model.fingerprint) if model else None
    except (EdgeAsdError, OSError) as error:
        return None, CheckResult(machine.id, "failed", "its bank cannot be read", str(error))
    if not filter_by_kind(version.recordings, "normal"):
        remedy = "When all other checks pass: edge-asd calibrate normal --minutes 10"
        return None, CheckResult(machine.id, "warning", "it is not calibrated yet", remedy)
    duration = format_duration(sum_duration_s(version.recordings, "normal"))
    return bank, CheckResult(
        machine.id, "ok", f"bank version {version.number} has {duration} of normal audio"
    )


def _compute_median_score(
    model: Model | None, bank: Bank | None, machine: MachineConfig, audio: np.ndarray
) -> float | None:
    if not model or not bank:
        return None
    detector = Detector(model, bank, None, machine.alarm.false_alarms_per_week)
    windows = detector.push_block(np.ascontiguousarray(audio))
    return float(np.median([window.score for window in windows])) if windows else None
