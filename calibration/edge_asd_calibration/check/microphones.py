"""Checks a machine's microphones for faults, level and channel order."""

from collections import Counter
from collections.abc import Callable, Iterator

import numpy as np

from edge_asd.errors import EdgeAsdError
from edge_asd.monitor.microphones import MICROPHONE_ROLES, FaultDetector, compute_levels_dbfs
from edge_asd.scoring.bank import Bank
from edge_asd_calibration.check.capture import MachineCapture
from edge_asd_calibration.check.result import CheckResult

# The noise floor of a 16-bit card is near -90 dBFS, and a fault can be 20 dB below the machine's level.
_MIN_LEVEL_DBFS = -65
_MIN_HEADROOM_DB = 3
# A smaller level difference is within the sensitivity tolerance of two microphones of the same type.
_MIN_LEVEL_DIFFERENCE_DB = 3
_DEFAULT_CAPTURE_REMEDY = (
    "Connect the card, and compare `device` and the channels in the config with `edge-asd devices`. "
    "This user must be in the group audio."
)

ScoreFunction = Callable[[np.ndarray], float | None]
"""Returns the bank's score for (n_samples, n_channels) audio, or None if no score is available."""


def check_microphones(
    capture: MachineCapture, bank: Bank | None, compute_score: ScoreFunction
) -> Iterator[CheckResult]:
    machine_id, channels = capture.machine.id, capture.machine.channels
    if capture.error:
        error = capture.error if isinstance(capture.error, EdgeAsdError) else EdgeAsdError(str(capture.error))
        yield CheckResult(machine_id, "failed", error.problem, error.remedy or _DEFAULT_CAPTURE_REMEDY)
        return
    audio, chunk_count = np.concatenate(capture.chunks), len(capture.chunks)
    detector = FaultDetector()
    fault_counts = Counter(fault for chunk in capture.chunks for fault in detector.detect_faults(chunk, bank))
    all_usable = True
    for index, level_dbfs in enumerate(compute_levels_dbfs(audio)):
        if faults := [
            (fault, count) for fault, count in fault_counts.most_common() if fault.channel == index
        ]:
            fault, count = faults[0]
            # Brief clipping may come from the technician tapping the microphone.
            is_transient = fault.kind == "clipping" and count <= chunk_count / 3
            extent = f" in {count} of {chunk_count} s" if count < chunk_count else ""
            message = fault.format_description(channels[index]) + extent
            yield CheckResult(machine_id, "warning" if is_transient else "failed", message, fault.remedy)
            all_usable &= is_transient
        else:
            label = f"the {MICROPHONE_ROLES[index]} microphone (channel {channels[index]})"
            yield _check_level(machine_id, label, level_dbfs, audio[:, index])
    if all_usable and len(channels) == 2:
        yield _check_channel_order(capture, audio, compute_score)


def _check_level(machine_id: str, label: str, level_dbfs: float, audio: np.ndarray) -> CheckResult:
    peak_dbfs = 20 * np.log10(np.abs(audio).max())
    message = f"{label} is at {level_dbfs:.0f} dBFS, with peaks at {peak_dbfs:.0f}"
    if level_dbfs < _MIN_LEVEL_DBFS:
        remedy = f"Expected at least {_MIN_LEVEL_DBFS} dBFS. If the machine is running, increase the gain."
        return CheckResult(machine_id, "warning", message, remedy)
    if peak_dbfs > -_MIN_HEADROOM_DB:
        remedy = "A louder fault would clip. Reduce the gain by 10 dB."
        return CheckResult(machine_id, "warning", message, remedy)
    return CheckResult(machine_id, "ok", message)


def _check_channel_order(
    capture: MachineCapture, audio: np.ndarray, compute_score: ScoreFunction
) -> CheckResult:
    """Unequal gains make levels unreliable, so the bank's scores take precedence if they are conclusive."""
    machine_id, (close_channel, far_channel) = capture.machine.id, capture.machine.channels
    swap_remedy = f"Swap the plugs, or set close_channel: {far_channel} and far_channel: {close_channel}."
    score, swapped_score = compute_score(audio), compute_score(audio[:, ::-1])
    if score is not None and swapped_score is not None:
        if score < 1 <= swapped_score:
            return CheckResult(machine_id, "ok", "close and far are wired as they were at calibration")
        if swapped_score < 1 <= score:
            message = "close and far are swapped since the calibration"
            return CheckResult(machine_id, "failed", message, swap_remedy)
    # The median over chunks is robust to a tap on one microphone.
    close_dbfs, far_dbfs = np.median([compute_levels_dbfs(chunk) for chunk in capture.chunks], axis=0)
    difference_db = close_dbfs - far_dbfs
    if difference_db >= _MIN_LEVEL_DIFFERENCE_DB:
        message = f"the close microphone is {difference_db:.0f} dB louder than the far one"
        return CheckResult(machine_id, "ok", message)
    if difference_db <= -_MIN_LEVEL_DIFFERENCE_DB:
        message = f"the microphones seem swapped: the far one is {-difference_db:.0f} dB louder"
        gain_remedy = (
            "If tapping the close one does move the close level, run the machine and match the gains."
        )
        return CheckResult(machine_id, "failed", message, f"{swap_remedy} {gain_remedy}")
    message = f"the levels differ by less than {_MIN_LEVEL_DIFFERENCE_DB} dB, so a swap cannot be detected"
    remedy = "If the machine is running, move the close microphone nearer to it, and the far one away."
    return CheckResult(machine_id, "warning", message, remedy)
