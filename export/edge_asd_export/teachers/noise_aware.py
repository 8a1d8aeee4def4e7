"""Noise-aware layers (Fujimura et al.), which denoise a teacher's tokens using the far microphone."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional

from edge_asd.errors import EdgeAsdError
from edge_asd_export.teachers.encoder import Encoder
from edge_asd_export.teachers.transformer import Attention, Transformer
from edge_asd_export.training import distributed
from edge_asd_export.training.loop import Schedule, train_model

HEAD_COUNT = 8
# The far channel is zeroed in some scenes, because the daemon keeps scoring when that microphone fails.
FAR_DROPOUT_PROBABILITY = 0.1


class UnitRms(nn.Module):
    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.float()
        return tokens / ((tokens * tokens).mean(2, keepdim=True) + 1e-6).sqrt()


class RmsNorm(nn.Module):
    """RMSNorm from primitive operators, as TensorRT 10.3 lacks it. The squares would overflow FP16."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.exact, self.gain = UnitRms(), nn.Parameter(torch.ones(width))

    def forward(self, tokens: Tensor) -> Tensor:
        return self.exact(tokens) * self.gain


class NoiseAwareLayer(nn.Module):
    """Cross-attention from the close tokens to the far tokens, then SwiGLU. Initialised to the identity."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.close_norm, self.far_norm, self.feed_norm = (RmsNorm(width) for _ in range(3))
        self.attention = Attention(width, HEAD_COUNT, bias=False)
        self.gate, self.widen = (nn.Linear(width, 3 * width, bias=False) for _ in range(2))
        self.narrow = nn.Linear(3 * width, width, bias=False)
        nn.init.zeros_(self.attention.out.weight)
        nn.init.zeros_(self.narrow.weight)

    def forward(self, close: Tensor, far: Tensor) -> Tensor:
        close = close + self.attention(self.close_norm(close), self.far_norm(far))
        normalized = self.feed_norm(close)
        return close + self.narrow(functional.silu(self.gate(normalized)) * self.widen(normalized))


class NoiseAwareEncoder(Encoder):
    """Runs both channels through the frozen teacher, and refines the close tokens after each block."""

    def __init__(self, teacher: Encoder) -> None:
        super().__init__()
        if not isinstance(teacher, Transformer):
            raise EdgeAsdError(f"Noise-aware layers need BEATs, EAT or Dasheng, not {teacher.family}.")
        if teacher.width % HEAD_COUNT:
            raise EdgeAsdError(
                f"Noise-aware layers need a teacher width divisible by {HEAD_COUNT}, not {teacher.width}."
            )
        self.teacher = teacher.requires_grad_(False)
        self.layers = nn.ModuleList(NoiseAwareLayer(teacher.width) for _ in teacher.blocks)
        (close_input,) = teacher.inputs
        far_input = close_input.model_copy(update={"name": f"far_{close_input.name}", "channel": 1})
        self.inputs = (close_input, far_input)
        self.family, self.provenance = f"na-{teacher.family}", teacher.provenance
        self.window_s, self.max_window_s = teacher.window_s, teacher.max_window_s
        self.width, self.band_count = teacher.width, teacher.band_count
        self.has_class_token = teacher.has_class_token

    def encode_tokens(self, *features: Tensor) -> Tensor:
        close, far = map(self.teacher.embed_patches, features)
        position_bias = self.teacher.compute_position_bias(int(close.shape[1]))
        for block, layer in zip(self.teacher.blocks, self.layers, strict=True):
            far = block(far, position_bias)
            close = layer(block(close, position_bias), far)
        return self.teacher.final_norm(close)

    def reshape_patches(self, tokens: Tensor, frame_count: int) -> Tensor:
        return self.teacher.reshape_patches(tokens, frame_count)

    def compute_loss(self, close: Tensor, far: Tensor, clean: Tensor) -> Tensor:
        """Return the mean squared error against the teacher's tokens for `clean`.

        close, far, clean: (batch, samples). A class token has the same weight as all patches together.
        """
        with torch.no_grad():
            target = self.teacher.encode_tokens(*self.teacher.compute_inputs(clean[..., None]))
        tokens = self.encode_tokens(*self.compute_inputs(torch.stack([close, far], 2)))
        errors = (tokens.float() - target).square()
        return errors[:, 0].mean() + errors[:, 1:].mean() if self.has_class_token else errors.mean()


def train_noise_aware(
    model: NoiseAwareEncoder,
    get_batch: Callable[[int], Sequence[Tensor]],
    steps: int,
    seed: int = 0,
    checkpoint_path: Path | None = None,
    learning_rate: float = 1e-4,
) -> list[float]:
    """Train the noise-aware layers, and return the losses. `get_batch(step)` returns (close, far, clean)."""

    def compute_loss(model: NoiseAwareEncoder, step: int) -> Tensor:
        close, far, clean = (audio.to(distributed.get_device()) for audio in get_batch(step))
        far_mask = torch.rand_like(far[:, :1]) >= FAR_DROPOUT_PROBABILITY
        return model.compute_loss(close, far * far_mask, clean)

    # The paper starts the EMA at step 20,000. A shorter run starts it at 90 % of its steps.
    schedule = Schedule(steps, learning_rate, ema=0.999, ema_after=min(20_000, steps * 9 // 10), seed=seed)
    return train_model(model, compute_loss, schedule, checkpoint_path, "Noise-aware layers")
