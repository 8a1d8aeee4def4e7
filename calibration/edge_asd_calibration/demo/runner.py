"""Runs the demo and renders it in the terminal."""

import logging
import math
import shlex
import time
from pathlib import Path

from rich.console import Console, Group
from rich.live import Live
from rich.text import Text

from edge_asd.api import Listener, Window
from edge_asd.config.schema import Config
from edge_asd.control.transfer import calibrate_files
from edge_asd.daemon.replay import replay_recordings
from edge_asd.errors import EdgeAsdError
from edge_asd.utils.formatting import describe_change, format_clock
from edge_asd_calibration.demo import scene

_PLAYBACK_SPEED = 30  # Multiple of real time. Applies only on a terminal.
_CHART_ROW_COUNT, _CHART_MAX_SCORE = 8, 4
_BLOCK_GLYPHS = " ▁▂▃▄▅▆▇█"
_LEVEL_STYLES = {"normal": "green", "warning": "yellow", "alarm": "bold red"}


def run_demo(directory: Path, report_path: Path | None, keep_files: bool) -> None:
    console = Console(highlight=False, markup=False, soft_wrap=True)
    config = Config(state_dir=directory / "state", box="demo")
    normal_path, fault_path = directory / "normal.wav", directory / "fault.wav"
    directory.mkdir(parents=True, exist_ok=True)
    console.print("Simulating a machine with background noise, and a close and a far microphone.")
    scene.write_calibration_audio(normal_path)
    scene.write_scenario_audio(fault_path)
    console.print(f"Calibrating on {scene.CALIBRATION_DURATION_S // 60} minutes of normal audio.")
    calibrate_files(config, [normal_path])
    console.print("Monitoring. A score of 0 is typical, and 1 is the alarm threshold.\n")
    _play_scenario(console, Listener.from_config(config), fault_path)
    if keep_files or report_path:
        logging.getLogger("edge_asd").setLevel(logging.ERROR)  # The events have already been printed.
        replay_recordings(config, [fault_path])
    if report_path:
        from edge_asd_calibration.report.history import write_history_report  # Defers matplotlib.

        write_history_report(report_path, config, None, None, None, max_clips=10)
        console.print(f"Wrote {report_path}")
    command = ["edge-asd", "score", str(fault_path), "--state", str(config.state_dir)]
    console.print(f"Next: {shlex.join(command)}" if keep_files else "Next: edge-asd demo --report demo.html")


def _play_scenario(console: Console, listener: Listener, path: Path) -> None:
    windows: list[Window] = []
    start_s = time.monotonic()
    with Live(console=console, auto_refresh=False) as live:
        for window in listener.score_file(path):
            previous = windows[-1] if windows else None
            windows.append(window)
            if caption := _build_caption(window, previous):
                console.print(Text(f"{format_clock(window.end_s):>5}  score {window.score:5.2f}  ") + caption)
            if console.is_terminal:
                live.update(_render_chart(windows, console), refresh=True)
                time.sleep(max(0, start_s + len(windows) / _PLAYBACK_SPEED - time.monotonic()))
        live.update(_render_chart(windows, console))
    console.print("\n" * (not console.is_terminal))
    if not any(window.alarm for window in windows):
        raise EdgeAsdError(
            f"The simulated fault raised no alarm (peak score {max(window.score for window in windows):.2f}, "
            "expected a sustained score of at least 1). This installation scores incorrectly."
        )


def _build_caption(window: Window, previous: Window | None) -> Text | None:
    if previous and window.alarm and not previous.alarm:
        return Text(f"ALARM: {describe_change(window.view, window.bands_hz)}", _LEVEL_STYLES["alarm"])
    if previous and previous.alarm and not window.alarm:
        return Text("The alarm clears.", _LEVEL_STYLES["normal"])
    if window.end_s == scene.DOOR_SLAM_S + 12 and not window.alarm:
        return Text("No alarm for that transient.", _LEVEL_STYLES["normal"])
    caption = scene.CAPTIONS.get(round(window.end_s)) if previous else "The machine runs normally."
    return Text(caption) if caption else None


def _render_chart(windows: list[Window], console: Console) -> Group:
    """Render the scores as a bar chart, coloured by alarm level."""
    stride = math.ceil(scene.SCENARIO_DURATION_S / max(20, console.width - 8))
    glyphs = _BLOCK_GLYPHS if console.encoding.startswith("utf") else "    #####"
    lines = [Text()]
    for row in reversed(range(_CHART_ROW_COUNT)):
        row_score = row * _CHART_MAX_SCORE / _CHART_ROW_COUNT
        line = Text(f"{row_score:4g} " if row_score.is_integer() else " " * 5, no_wrap=True)
        for window in windows[::stride]:
            height_eighths = round((window.score - row_score) * 8 * _CHART_ROW_COUNT / _CHART_MAX_SCORE)
            glyph_index = min(8, max(row == 0, height_eighths))
            if glyph_index or row_score != 1:
                line.append(glyphs[glyph_index], _LEVEL_STYLES[window.level])
            else:
                line.append("_", "red")
        lines.append(line)
    latest = windows[-1]
    footer = Text.assemble(
        f"{format_clock(latest.end_s):>9}  score {latest.score:.2f}  ",
        (latest.level, _LEVEL_STYLES[latest.level]),
    )
    return Group(*lines, footer)
