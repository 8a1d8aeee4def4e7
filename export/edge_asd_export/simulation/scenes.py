"""Renders machine and noise signals in simulated rooms, on the training device."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.fft import next_fast_len
from torch import Tensor

from edge_asd.audio import RATE_HZ
from edge_asd_export.simulation.rooms import MACHINE_SOURCE_COUNT, NOISE_SOURCE_COUNT, simulate_room_responses

_EARLY_REFLECTION_SAMPLES = RATE_HZ // 20


class _RandomSampler:
    """Samples seeded random tensors of shape (room_count, *shape)."""

    def __init__(self, seed: Sequence[int], room_count: int, device: torch.device) -> None:
        self.room_count, self.device = room_count, device
        self.generator = torch.Generator(device).manual_seed(int(np.random.default_rng(seed).integers(2**62)))

    def sample_uniform(self, low: float, high: float, *shape: int) -> Tensor:
        return low + (high - low) * torch.rand(
            self.room_count, *shape, generator=self.generator, device=self.device
        )

    def sample_normal(self, *shape: int) -> Tensor:
        return torch.randn(self.room_count, *shape, generator=self.generator, device=self.device)

    def sample_index(self, count: int, *shape: int) -> Tensor:
        return torch.randint(count, (self.room_count, *shape), generator=self.generator, device=self.device)

    def sample_gain(self, low_db: float, high_db: float, *shape: int) -> Tensor:
        return 10 ** (self.sample_uniform(low_db, high_db, *shape) / 20)

    def sample_mask(self, probability: float, *shape: int) -> Tensor:
        return self.sample_uniform(0, 1, *shape) < probability

    def sample_frequency_responses(
        self, count: int, bin_count: int, std_db: float, knot_count: int = 10
    ) -> Tensor:
        """Return smooth magnitude responses (room_count, count, bin_count), with log-spaced knots."""
        log_frequency = torch.log1p(torch.linspace(0, 80, bin_count, device=self.device))
        knot_position = log_frequency / np.log(81) * (knot_count - 1)
        knot_indices = torch.arange(knot_count, device=self.device)[:, None]
        interpolation_weights = (1 - (knot_position - knot_indices).abs()).clamp(min=0)
        return 10 ** (std_db / 20 * self.sample_normal(count, knot_count) @ interpolation_weights)


class _SignalPool:
    """Signals of any length, normalised to unit variance and indexed circularly."""

    def __init__(self, signals: Sequence[np.ndarray], device: torch.device) -> None:
        lengths = [len(signal) for signal in signals]
        self._samples = torch.from_numpy(np.concatenate(signals, dtype=np.float32)).to(device)
        for samples in self._samples.split(lengths):
            samples /= samples.std(correction=0) + 1e-9
        self._lengths = torch.tensor(lengths, device=device)
        self._starts = self._lengths.cumsum(0) - self._lengths

    def sample_spectra(self, sampler: _RandomSampler, count: int, sample_count: int) -> Tensor:
        """Return the complex spectra (rooms, count, bins) of random excerpts of `sample_count` samples."""
        indices = sampler.sample_index(len(self._lengths), count, 1)
        offsets = sampler.sample_index(2**30, count, 1) + torch.arange(sample_count, device=sampler.device)
        return torch.fft.rfft(self._samples[self._starts[indices] + offsets % self._lengths[indices]])


class SceneSimulator:
    """Generates seeded scenes: a machine at the close microphone, and four noise sources around it.

    The microphones differ in gain, by up to 12 dB, and in frequency response and delay.

    augment: also equalise the sources randomly, add a secondary machine source to some scenes, and raise
    the SNR of some scenes by up to 30 dB.
    hall_fraction: the fraction of the rooms that are factory halls instead of the paper's small rooms.
    """

    def __init__(
        self,
        machines: Sequence[np.ndarray],
        noises: Sequence[np.ndarray],
        seed: int = 0,
        room_count: int = 64,
        device: torch.device | str = "cpu",
        augment: bool = False,
        hall_fraction: float = 0.0,
    ) -> None:
        self._seed, self._device, self._augment = seed, torch.device(device), augment
        self._responses = torch.from_numpy(simulate_room_responses(room_count, seed, hall_fraction)).to(
            device
        )
        self._machines, self._noises = _SignalPool(machines, self._device), _SignalPool(noises, self._device)

    @torch.no_grad()
    def generate_batch(
        self, step: int, batch_size: int, duration_s: float = 10.0, sources_per_room: int = 1
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return close, far and clean audio, each (batch_size, samples).

        The clean audio has the reflections of the first 50 ms, and no noise.

        sources_per_room: each room renders this many machines and noises, and mixes all their pairs, which
        divides the rendering cost by the same number.
        """
        sample_count, room_count = round(duration_s * RATE_HZ), -(-batch_size // sources_per_room**2)
        pair_shape = (sources_per_room, sources_per_room, 1, 1)
        with torch.autocast(self._device.type, enabled=False):
            sampler = _RandomSampler([self._seed, step], room_count, self._device)
            # Half of the microphone pairs are nearly matched: the same model on the same sound card.
            mismatch = torch.where(sampler.sample_mask(0.5, 1), 0.15, 1.0)
            machine, noise = self._render_sources(sampler, mismatch, sources_per_room, sample_count)
            snr = sampler.sample_gain(-10, 10, *pair_shape)
            if self._augment:
                snr *= sampler.sample_gain(0, 30, *pair_shape) ** sampler.sample_mask(0.2, *pair_shape)
            level = sampler.sample_gain(-50, -20, *pair_shape) / (1 + snr**-2).sqrt()
            far_gain = sampler.sample_gain(-12, 12, *pair_shape) ** mismatch[:, None, None, None]
            audio = machine[:, :, None] * torch.cat([level, level * far_gain, level], dim=3)
            audio[:, :, :, :2].addcmul_(noise[:, None], torch.cat([level, level * far_gain], dim=3) / snr)
            close, far, clean = audio.flatten(0, 2)[:batch_size].unbind(1)
            return close, far, clean

    def _render_sources(
        self, sampler: _RandomSampler, mismatch: Tensor, count: int, sample_count: int
    ) -> tuple[Tensor, Tensor]:
        """Return machines (rooms, count, 3, samples) and noises (rooms, count, 2, samples).

        Axis 2 is close, far and, for machines, clean.
        """
        # The convolution is circular, so the reverberation is in steady state from the first sample.
        response_samples = self._responses.shape[-1]
        fft_size = next_fast_len(max(sample_count, response_samples), real=True)
        bin_count, position_count = fft_size // 2 + 1, MACHINE_SOURCE_COUNT if self._augment else 1
        responses = self._responses[sampler.sample_index(len(self._responses))]
        close_responses = responses[:, :1, :position_count]
        early_end = close_responses.abs().argmax(-1, keepdim=True) + _EARLY_REFLECTION_SAMPLES
        early_mask = torch.arange(response_samples, device=self._device) < early_end
        machine_responses = torch.cat([responses[:, :, :position_count], close_responses * early_mask], dim=1)
        machine_responses = machine_responses / close_responses.norm(dim=-1, keepdim=True)

        machine_count, noise_count = count * position_count, count * NOISE_SOURCE_COUNT
        machine_spectra = self._machines.sample_spectra(sampler, machine_count, fft_size)
        noise_spectra = self._noises.sample_spectra(sampler, noise_count, fft_size)
        if self._augment:
            machine_spectra *= sampler.sample_frequency_responses(machine_count, bin_count, 3)
            secondary_gain = sampler.sample_gain(-20, 0, count, 1) * sampler.sample_mask(0.4, count, 1)
            machine_spectra[:, 1::position_count] *= secondary_gain
            noise_responses = sampler.sample_frequency_responses(noise_count, bin_count, 4)
            noise_spectra *= noise_responses * sampler.sample_gain(-6, 6, noise_count, 1)

        close_magnitude, far_deviation = sampler.sample_frequency_responses(2, bin_count, 2).unbind(1)
        delay_samples = mismatch * sampler.sample_uniform(-16, 16, 1)
        delay_cycles = delay_samples * torch.arange(bin_count, device=self._device) / fft_size
        far_response = torch.polar(close_magnitude * far_deviation**mismatch, -2 * torch.pi * delay_cycles)
        microphones = torch.stack([close_magnitude + 0j, far_response], dim=1)
        machine = _convolve_sources(machine_spectra, machine_responses, microphones[:, [0, 1, 0]], fft_size)
        noise = _convolve_sources(
            noise_spectra, responses[:, :, MACHINE_SOURCE_COUNT:], microphones, fft_size
        )
        return machine[..., :sample_count], noise[..., :sample_count]


def _convolve_sources(
    source_spectra: Tensor, room_responses: Tensor, microphone_responses: Tensor, fft_size: int
) -> Tensor:
    """Return audio (rooms, count, microphones, fft_size), normalised to unit RMS at microphone 0.

    source_spectra: (rooms, count * positions, bins).
    room_responses: (rooms, microphones, positions, samples).
    microphone_responses: complex (rooms, microphones, bins).
    """
    transfer_functions = torch.fft.rfft(room_responses, fft_size) * microphone_responses[:, :, None]
    position_count = transfer_functions.shape[2]
    source_spectra = source_spectra.unflatten(1, (-1, position_count))
    spectra = sum(
        source_spectra[:, :, None, position] * transfer_functions[:, None, :, position]
        for position in range(position_count)
    )
    audio = torch.fft.irfft(spectra, fft_size)
    return audio * (fft_size**0.5 / audio[:, :, :1].norm(dim=-1, keepdim=True).clamp(min=1e-12))
