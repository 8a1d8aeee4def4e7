"""The embedded denoising network: estimates the close microphone's noise-free levels, and their error.

Its layers receive only level differences, so a gain applied to both microphones shifts the output equally.
Submodule and buffer names are the names of the ONNX initialisers: renaming one breaks existing models.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_asd.models.frontend.embedded import FINE_BIN_COUNT, FRAME_COUNT, MEL_COUNT

HOP_CHANNELS, MEL_CHANNELS, FINE_CHANNELS = 16, 80, 24
VIEW_COUNT, FINE_INPUT_COUNT = 3, 10
_SCALE_DB = 10
_FINE_BINS_PER_MEL = FINE_BIN_COUNT // MEL_COUNT


def _build_frequency_conv(
    in_channels: int, out_channels: int, kernel_size: int = 1, dilation: int = 1
) -> nn.Conv2d:
    """Convolves (batch, channels, 1, bins) over frequency. ONNX Runtime runs Conv2d faster than Conv1d."""
    padding = kernel_size // 2 * dilation
    return nn.Conv2d(
        in_channels, out_channels, (1, kernel_size), padding=(0, padding), dilation=(1, dilation)
    )


def _build_difference_matrix(rows: list[dict[int, float]], column_count: int) -> Tensor:
    """Return a dense matrix, divided by _SCALE_DB, from sparse rows of {column: coefficient}."""
    return torch.tensor(
        [[row.get(column, 0.0) / _SCALE_DB for column in range(column_count)] for row in rows]
    )


class HopNetwork(nn.Module):
    """Maps log-mel frames (hops, 2, FRAME_COUNT, MEL_COUNT) in dB to two outputs.

    They are the denoised close frames (hops, FRAME_COUNT, MEL_COUNT), and time-pooled features
    (hops, 2 * HOP_CHANNELS, MEL_COUNT).
    """

    def __init__(self) -> None:
        super().__init__()
        self.setting = nn.Sequential(
            _build_frequency_conv(8, 32, 5), nn.ReLU(), _build_frequency_conv(32, HOP_CHANNELS, 3, 4)
        )
        self.first = nn.Conv2d(2, HOP_CHANNELS, (4, 3), stride=(2, 1), padding=1)
        self.second = nn.Conv2d(HOP_CHANNELS, HOP_CHANNELS, 3, padding=1)
        self.gain = nn.Conv2d(HOP_CHANNELS, 2, 1)

    def forward(self, frames: Tensor) -> tuple[Tensor, Tensor]:
        mean = frames.mean(dim=2, keepdim=True)
        deviations = (frames - mean) / _SCALE_DB
        close, far = mean[:, :1], mean[:, 1:]
        level_difference = ((far - close) / _SCALE_DB).clamp(-5, 5)
        conditioning = [
            level_difference,
            level_difference - level_difference.mean(dim=3, keepdim=True),
            (close - close.mean(dim=3, keepdim=True)) / (2 * _SCALE_DB),
            deviations.abs().mean(dim=2, keepdim=True),
            deviations.amax(dim=2, keepdim=True),
            (deviations[:, :1] - deviations[:, 1:]).abs().mean(dim=2, keepdim=True),
        ]
        hidden = functional.relu(self.first(deviations) + self.setting(torch.cat(conditioning, dim=1)))
        hidden = functional.relu(self.second(hidden))
        gain = self.gain(hidden).transpose(1, 2).reshape(-1, FRAME_COUNT, MEL_COUNT)
        pool_size = (FRAME_COUNT // 2, 1)
        pooled = torch.cat(
            [functional.avg_pool2d(hidden, pool_size), functional.max_pool2d(hidden, pool_size)], dim=1
        )
        return frames[:, 0] + _SCALE_DB * gain, pooled[:, :, 0]


class ResidualBlock(nn.Module):
    """Mixes adjacent mel bins (`near`) with the mean over all bins (`whole`), which encodes channel gains."""

    def __init__(self, dilation: int) -> None:
        super().__init__()
        self.near = _build_frequency_conv(MEL_CHANNELS, MEL_CHANNELS, 3, dilation)
        self.out = _build_frequency_conv(MEL_CHANNELS, MEL_CHANNELS)
        self.whole = _build_frequency_conv(MEL_CHANNELS, MEL_CHANNELS)

    def forward(self, hidden: Tensor) -> Tensor:
        global_context = self.whole(functional.adaptive_avg_pool2d(hidden, 1))
        return hidden + self.out(functional.relu(self.near(hidden) + global_context))


class WindowNetwork(nn.Module):
    """Maps the result of `build_window_inputs` to denoised views and a denoised fine spectrum.

    Their shapes are (windows, 2, VIEW_COUNT, MEL_COUNT) and (windows, 2, FINE_BIN_COUNT). Axis 1 holds the
    estimate in dB, and the natural logarithm of its expected error in dB.
    """

    of_fine: Tensor
    of_views: Tensor

    def __init__(self) -> None:
        super().__init__()
        # Each input relative to the level of its own microphone. The last view rows come from HopNetwork.
        fine_rows: list[dict[int, float]] = [{1: 1, 0: -1}, {4: 1, 0: -0.5, 1: -0.5}]
        fine_rows += [{row: 1.0, 0: -1} for row in (2, 5, 6, 8)] + [{row: 1.0, 1: -1} for row in (3, 7, 9)]
        view_pairs = ((1, 0), (3, 0), (4, 3), (5, 2), (6, 0), (7, 1), (8, 2))
        view_rows = [{row: 1.0, reference_row: -1} for row, reference_row in view_pairs] + [{2: 1.0}]
        self.of_fine = nn.Buffer(_build_difference_matrix(fine_rows, FINE_INPUT_COUNT), persistent=False)
        self.of_views = nn.Buffer(_build_difference_matrix(view_rows, 3 * VIEW_COUNT), persistent=False)
        self.fine_in = nn.Sequential(
            _build_frequency_conv(FINE_INPUT_COUNT, FINE_CHANNELS, 5),
            nn.ReLU(),
            _build_frequency_conv(FINE_CHANNELS, FINE_CHANNELS, 5),
            nn.ReLU(),
        )
        self.down = nn.Conv2d(
            FINE_CHANNELS, MEL_CHANNELS, (1, _FINE_BINS_PER_MEL), stride=(1, _FINE_BINS_PER_MEL)
        )
        self.mel_in = _build_frequency_conv(3 * VIEW_COUNT + 3 * HOP_CHANNELS, MEL_CHANNELS)
        self.position = nn.Parameter(torch.zeros(1, MEL_CHANNELS, 1, MEL_COUNT))
        self.blocks = nn.Sequential(*(ResidualBlock(dilation) for dilation in (1, 2, 4, 8, 1)))
        self.views_out = _build_frequency_conv(MEL_CHANNELS, 2 * VIEW_COUNT)
        self.up = _build_frequency_conv(MEL_CHANNELS, FINE_CHANNELS, 3)
        self.fine_mid = _build_frequency_conv(FINE_CHANNELS, FINE_CHANNELS, 3, 3)
        self.fine_out = nn.Sequential(
            _build_frequency_conv(FINE_CHANNELS, FINE_CHANNELS, 3),
            nn.ReLU(),
            _build_frequency_conv(FINE_CHANNELS, 2),
        )

    def forward(self, fine: Tensor, views: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        fine_features = self.fine_in(_compute_relative_levels(self.of_fine, fine))
        mel_inputs = torch.cat([_compute_relative_levels(self.of_views, views), hidden[:, :, None]], dim=1)
        mel_features = self.blocks(self.mel_in(mel_inputs) + self.down(fine_features) + self.position)
        upsampled = functional.interpolate(self.up(mel_features), scale_factor=(1, _FINE_BINS_PER_MEL))
        fine_output = self.fine_out(functional.relu(self.fine_mid(fine_features) + upsampled))
        return (
            _apply_correction(
                views[:, None, :VIEW_COUNT],
                self.views_out(mel_features).reshape(-1, 2, VIEW_COUNT, MEL_COUNT),
            ),
            _apply_correction(fine[:, :1], fine_output[:, :, 0]),
        )


def _compute_relative_levels(difference_matrix: Tensor, levels_db: Tensor) -> Tensor:
    """(batch, rows, bins) -> (batch, 1 + differences, 1, bins): zero-mean row 0, then row differences"""
    spectral_shape = (levels_db[:, :1] - levels_db[:, :1].mean(dim=2, keepdim=True)) / _SCALE_DB
    return torch.cat([spectral_shape, (difference_matrix @ levels_db).clamp(-5, 5)], dim=1)[:, :, None]


def _apply_correction(observed_db: Tensor, output: Tensor) -> Tensor:
    """Add channel 0 of `output` to the observed levels as a residual. Channel 1 is the log error."""
    return torch.cat([observed_db + _SCALE_DB / 2 * output[:, :1], output[:, 1:]], dim=1)


class EmbeddedNetwork(nn.Module):
    """The model's two graphs. At run time, the features of the latest hops are buffered between them."""

    def __init__(self) -> None:
        super().__init__()
        self.hop, self.window = HopNetwork(), WindowNetwork()
        with torch.no_grad():  # The initial output approximates the close microphone's input.
            for layer in (self.hop.gain, self.window.views_out, self.window.fine_out[-1]):
                for parameter in layer.parameters():
                    parameter.mul_(0.01)
