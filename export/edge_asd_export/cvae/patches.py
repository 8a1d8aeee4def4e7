"""A dataset of the log-mel patches of audio clips."""

import math
import tempfile
from collections.abc import Iterable, Iterator

import numpy as np
import torch
from torch import Tensor

from edge_asd.audio import RATE_HZ
from edge_asd.errors import EdgeAsdError
from edge_asd_export.cvae.model import LOG_MEL, MEL_COUNT, PATCH_FRAMES, PATCH_SAMPLES, get_close_channel

MAX_SEGMENT_SAMPLES = 30 * RATE_HZ
STRIDE_FRAMES = 16  # 0.5 s. Closer patches are redundant for fitting a mixture or estimating a quantile.
_INFERENCE_BATCH_SIZE = 64


class PatchDataset:
    """Frames are memory-mapped from a temporary file, so the audio may exceed RAM.

    Clips are cut into segments, which are assigned alternately to two disjoint splits. A patch is identified
    by the index of its first frame: `starts` lists all of them, and `split_starts` those of each split.
    """

    def __init__(self, clips: Iterable[np.ndarray]) -> None:
        segment_starts, frame_count = [], 0
        with tempfile.TemporaryFile() as file:
            for audio in map(get_close_channel, clips):
                if len(audio) < PATCH_SAMPLES:
                    continue
                for segment in np.array_split(audio, math.ceil(len(audio) / MAX_SEGMENT_SAMPLES)):
                    frames = LOG_MEL.compute_tensor(segment[None, :, None])[0]
                    file.write(frames.astype(np.float32).tobytes())
                    segment_starts.append(frame_count + np.arange(len(frames) - PATCH_FRAMES + 1))
                    frame_count += len(frames)
            if not segment_starts:
                raise EdgeAsdError(
                    f"The CVAE needs clips of {PATCH_SAMPLES / RATE_HZ:.2f} s or more, and found none."
                )
            file.flush()
            self.frames = np.memmap(file, np.float32, "r", shape=(frame_count, MEL_COUNT))
        self.starts = np.concatenate(segment_starts)
        self.split_starts = [np.concatenate([self.starts[:0], *segment_starts[split::2]]) for split in (0, 1)]
        self.duration_s = frame_count * LOG_MEL.hop_samples / RATE_HZ

    def load_patches(self, starts: np.ndarray) -> Tensor:
        """Return float32 (len(starts), PATCH_FRAMES, MEL_COUNT)."""
        return torch.from_numpy(np.asarray(self.frames[starts[:, None] + np.arange(PATCH_FRAMES)]))

    def sample_patches(self, starts: np.ndarray, count: int) -> Tensor:
        """Return `count` random patches, using torch's generator, which the training loop seeds per step."""
        return self.load_patches(starts[torch.randint(len(starts), (count,)).numpy()])

    def iter_batches(self, starts: np.ndarray, max_patches: int) -> Iterator[Tensor]:
        """Yield batches of evenly spaced patches, at most `max_patches` in total."""
        strided_starts = starts[:: max(STRIDE_FRAMES, math.ceil(len(starts) / max_patches))]
        for offset in range(0, len(strided_starts), _INFERENCE_BATCH_SIZE):
            yield self.load_patches(strided_starts[offset : offset + _INFERENCE_BATCH_SIZE])
