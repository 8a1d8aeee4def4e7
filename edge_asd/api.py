"""The Python API: scores arrays and files with the alarm pipeline of the daemon."""

import math
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal

import numpy as np

from edge_asd.audio import RATE_HZ
from edge_asd.audio.arrays import convert_to_blocks
from edge_asd.audio.files import find_audio, read_blocks
from edge_asd.audio.hops import HOP_SAMPLES, HopBuffer
from edge_asd.banks.refit import load_current_bank
from edge_asd.config.channel_layout import ChannelLayout
from edge_asd.config.load import load_config
from edge_asd.config.schema import AlarmConfig, Config
from edge_asd.detector import Detector, WindowScore
from edge_asd.errors import EdgeAsdError, InputError
from edge_asd.messages import Level, Pattern
from edge_asd.models.base import Model
from edge_asd.models.loader import load_model, open_model
from edge_asd.monitor.microphones import MicrophoneFault
from edge_asd.monitor.pipeline import AlarmPipeline, LookaheadScorer
from edge_asd.scoring.bank import Bank
from edge_asd.scoring.fitting.bank import fit_bank
from edge_asd.scoring.format_mismatch import create_format_validator
from edge_asd.scoring.references import Reference
from edge_asd.utils.parallel import prefetch_items

__all__ = ["EdgeAsdError", "InputError", "Listener", "Window"]

AudioSource = np.ndarray | Path | str
_ARRAY_NAME = "The audio"


@dataclass(frozen=True, kw_only=True)
class Window(WindowScore):
    """One window's score, and the state of the alarm after it."""

    alarm: bool
    level: Level
    sensor_fault: str | None = None
    """The microphone fault that affects this window. If it prevented scoring, `score` is NaN."""
    steady: bool = False
    """The window is scored and holds only running time: no start, grace period or stop."""
    pattern: Pattern = "sustained"
    """The kind of evidence in this second. In the window that raises an alarm, it is the alarm's cause."""

    @property
    def scored(self) -> bool:
        """False if a sensor fault prevented scoring. Such a window neither raises nor clears an alarm."""
        return not math.isnan(self.score)


class Listener:
    """Scores audio against one machine's bank. Calls are independent, and modify no state."""

    def __init__(
        self, model: Model, bank: Bank, alarm: AlarmConfig | None = None, layout: ChannelLayout | None = None
    ) -> None:
        self._layout = layout or ChannelLayout()
        self.model, self.bank, self.alarm = model, bank, alarm or AlarmConfig()
        self._prototype = Detector(model, bank, false_alarms_per_week=self.alarm.false_alarms_per_week)

    @classmethod
    def load(
        cls,
        config: Path | str | None = None,
        *,
        state: Path | str | None = None,
        machine: str | None = None,
        model: Path | str | None = None,
    ) -> "Listener":
        """Open a calibration stored by `edge-asd calibrate`. The arguments match the common CLI options."""
        return cls.from_config(load_config(config, state_dir=state, machine=machine, model=model))

    @classmethod
    def from_config(cls, config: Config) -> "Listener":
        machine, model = config.get_single_machine(), open_model(config)
        bank = load_current_bank(config.state_dir, machine.id, model)
        return cls(model, bank, machine.alarm, ChannelLayout.from_config(config))

    @classmethod
    def fit(
        cls,
        normal: AudioSource | Iterable[AudioSource],
        rate_hz: float | None = None,
        *,
        noise: AudioSource | Iterable[AudioSource] = (),
        model: Path | str | None = None,
    ) -> "Listener":
        """Calibrate in memory on files, directories, or arrays at `rate_hz`. noise: the machine is off."""
        references = [
            *_iter_references("normal", normal, rate_hz),
            *_iter_references("noise", noise, rate_hz),
        ]
        loaded_model = load_model(model)
        return cls(loaded_model, fit_bank(loaded_model, references))

    def score(self, audio: np.ndarray, rate_hz: float) -> list[Window]:
        """audio: (samples,) or (samples, channels), close microphone first; float in ±1, int16 or int32.

        With more than two channels, the machine's close_channel and far_channel select the microphones.
        """
        return list(self.score_blocks([audio], rate_hz))

    def score_blocks(self, blocks: Iterable[np.ndarray], rate_hz: float) -> Iterator[Window]:
        """Score consecutive arrays as they arrive. The result does not depend on their sizes."""
        resampled = convert_to_blocks(
            _ARRAY_NAME,
            blocks,
            rate_hz,
            self._prototype.channels,
            self._layout.channels,
            create_format_validator(_ARRAY_NAME, self.bank),
        )
        return _StreamScorer(_ARRAY_NAME, self._prototype, self.alarm).iter_windows(resampled)

    def score_file(self, path: Path | str) -> Iterator[Window]:
        """Score a recording of any length in constant memory."""
        channel_map, validate_block = (
            self._layout.get_channel_map(Path(path)),
            create_format_validator(path, self.bank),
        )
        blocks = prefetch_items(
            read_blocks(Path(path), self._prototype.channels, channel_map, validate_block)
        )
        return _StreamScorer(str(path), self._prototype, self.alarm).iter_windows(blocks)


class _StreamScorer:
    """Runs an `AlarmPipeline` over one stream, and yields one `Window` per second, scored or not."""

    def __init__(self, source_name: str, prototype: Detector, config: AlarmConfig) -> None:
        self._source_name, self._window_s = source_name, prototype.model.window_s
        self._pipeline = AlarmPipeline(config, range(prototype.channels))
        self._pipeline.set_detector(prototype)
        self._lookahead = LookaheadScorer()
        self._elapsed_s = 0
        self._has_scored_window = False
        self._last_fault: MicrophoneFault | None = None

    def iter_windows(self, blocks: Iterable[np.ndarray]) -> Iterator[Window]:
        """blocks: float32, (samples, channels) at RATE_HZ. Raises InputError if no window was scored."""
        hop_buffer, sample_count = HopBuffer(), 0
        for block in blocks:
            sample_count += len(block)
            chunks = hop_buffer.push_block(block)
            for start in range(0, len(chunks), HOP_SAMPLES):
                yield from self._process_chunk(chunks[start:])
        # A window whose length is not a multiple of the hop can end in the final partial hop.
        if (tail_samples := sample_count % HOP_SAMPLES) and (detector := self._pipeline.detector):
            tail = hop_buffer.push_block(np.zeros((HOP_SAMPLES, block.shape[1]), np.float32))[:tail_samples]
            yield from map(self._process_window, detector.push_block(tail))
        if not self._has_scored_window:
            raise self._build_no_window_error(sample_count)

    def _process_chunk(self, buffered: np.ndarray) -> list[Window]:
        """Process the first chunk of `buffered`."""
        self._elapsed_s += 1
        detector = self._pipeline.check_chunk(buffered[:HOP_SAMPLES], self._elapsed_s)
        self._last_fault = self._pipeline.sensor_fault or self._last_fault
        if detector and (windows := self._lookahead.score_chunk(detector, buffered)):
            return [self._process_window(window) for window in windows]
        start_s = self._elapsed_s - math.ceil(self._window_s)
        return [self._build_unscored_window(start_s)] if start_s >= 0 else []

    def _process_window(self, window: WindowScore) -> Window:
        pipeline = self._pipeline
        segment_start_s = self._elapsed_s - self._lookahead.segment_s
        start_s, end_s = segment_start_s + window.start_s, segment_start_s + window.end_s
        if not math.isfinite(window.score):
            raise InputError(
                f"{self._source_name}: the score at {start_s:.0f} s is {window.score}, "
                "expected a finite number."
            )
        if not (processed := pipeline.process_window(window)):
            return self._build_unscored_window(start_s)
        self._has_scored_window = True
        fault = pipeline.sensor_fault
        fields: dict[str, Any] = {**vars(processed), "start_s": start_s, "end_s": end_s}
        return Window(
            **fields,
            alarm=pipeline.alarm.active,
            level=pipeline.alarm.level,
            steady=pipeline.is_steady,
            pattern=pipeline.alarm.pattern,
            sensor_fault=pipeline.describe_fault(fault).reason if fault else None,
        )

    def _build_unscored_window(self, start_s: float) -> Window:
        """The window overlaps the last fault, or the switch between one and two microphones after it."""
        fault = self._last_fault
        return Window(
            start_s=float(start_s),
            end_s=start_s + self._window_s,
            score=math.nan,
            view="",
            bands_hz=(),
            off=False,
            resembles=None,
            nearest=("", 0.0),
            alarm=self._pipeline.alarm.active,
            level=self._pipeline.alarm.level,
            pattern=self._pipeline.alarm.pattern,
            sensor_fault=fault.format_description(fault.channel) if fault else None,
        )

    def _build_no_window_error(self, sample_count: int) -> InputError:
        if (fault := self._last_fault) and sample_count >= self._window_s * RATE_HZ:
            return InputError(
                f"{self._source_name}: sensor fault, no window was scored: "
                f"{fault.format_description(fault.channel)}. {fault.remedy}"
            )
        duration_s = sample_count * 100 // RATE_HZ / 100  # Rounded down, so it never equals the window.
        return InputError(
            f"{self._source_name}: is too short to score: it lasts {duration_s:g} s, "
            f"and one window takes {self._window_s:g} s."
        )


def _iter_references(
    kind: Literal["normal", "noise"], sources: AudioSource | Iterable[AudioSource], rate_hz: float | None
) -> Iterator[Reference]:
    source_list = [sources] if isinstance(sources, np.ndarray | os.PathLike | str) else sources
    for index, source in enumerate(source_list):
        name = f"{kind}[{index}]"
        if not isinstance(source, np.ndarray):
            for path in find_audio([source]):
                yield Reference(str(path), partial(read_blocks, path), kind)
        elif rate_hz is None:
            raise InputError(f"{name} is an array and rate_hz is None, expected its sample rate in Hz.")
        else:
            yield Reference(name, partial(convert_to_blocks, name, [source], rate_hz), kind)
