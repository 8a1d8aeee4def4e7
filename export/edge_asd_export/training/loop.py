"""The resumable, data-parallel training loop shared by all models."""

import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from edge_asd.errors import EdgeAsdError
from edge_asd.utils.files import atomic_write
from edge_asd.utils.progress import print_status, report_step_progress
from edge_asd_export.training import distributed

ModuleT = TypeVar("ModuleT", bound=nn.Module)

CHECKPOINT_VERSION = 1
CHECKPOINT_INTERVAL_S = 20.0
REPORT_INTERVAL_S = 0.5  # Reading a loss synchronises with the GPU, so it is not done at every step.


@dataclass(frozen=True)
class Schedule:
    """AdamW hyperparameters. The field names are stored in checkpoints.

    steps: the total batch count. N processes consume N batches per update.
    ema: decay of the exponential moving average of the weights, which starts at step `ema_after`.
    """

    steps: int
    learning_rate: float = 1e-3
    warmup_steps: int = 0
    cosine: bool = False
    weight_decay: float = 0.01
    clip_norm: float | None = None
    ema: float | None = None
    ema_after: int = 0
    mixed_precision: bool = True
    seed: int = 0

    def compute_learning_rate(self, step: int) -> float:
        warmup_factor = min(1, (step + 1) / max(1, self.warmup_steps))
        decay_factor = (1 + math.cos(math.pi * step / self.steps)) / 2 if self.cosine else 1
        return self.learning_rate * warmup_factor * decay_factor


def train_model(
    model: ModuleT,
    compute_loss: Callable[[ModuleT, int], Tensor],
    schedule: Schedule,
    checkpoint_path: Path | None = None,
    title: str = "Training",
    device: torch.device | None = None,
) -> list[float]:
    """Train the parameters that require gradients, and return the loss of each update.

    `compute_loss(model, step)` loads batch `step` onto `device`, which defaults to this process's device.
    torch is reseeded at each step, so a run resumed from `checkpoint_path` equals an uninterrupted run.
    That requires the same hardware and thread count. On a GPU, attention gradients still vary by rounding.
    The model is left on the CPU in evaluation mode, with its EMA weights if `schedule.ema` is set.
    """
    device = device or distributed.get_device()
    torch.backends.cudnn.deterministic = True  # The other algorithms sum in an arbitrary order.
    use_bf16 = (
        schedule.mixed_precision
        and device.type == "cuda"
        and torch.cuda.is_bf16_supported(including_emulation=False)
    )
    model.to(device).train()
    parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
    state = _TrainingState(model, parameters, schedule)
    if checkpoint_path and checkpoint_path.exists():
        state.load(checkpoint_path)
        print_status(f"{title}: resuming at step {state.step} of {schedule.steps}")

    pending_losses: list[Tensor] = []
    last_save_s = last_report_s = time.monotonic()
    with report_step_progress(title, schedule.steps) as update_progress:
        while state.step < schedule.steps:
            step = state.step + distributed.get_rank()
            set_seed(int(np.random.SeedSequence([schedule.seed, step]).generate_state(1)[0]), device)
            try:
                with torch.autocast(device.type, torch.bfloat16, enabled=use_bf16):
                    loss = compute_loss(model, step)
                loss.backward()
            except torch.OutOfMemoryError as error:
                raise EdgeAsdError(
                    f"{title}: device {device} ran out of memory at step {step}. Use a smaller batch size."
                ) from error
            pending_losses.append(loss.detach().float().clone())
            distributed.all_reduce_mean(
                [pending_losses[-1], *(p.grad for p in parameters if p.grad is not None)]
            )
            state.apply_gradients()

            now_s, is_finished = time.monotonic(), state.step == schedule.steps
            if is_finished or now_s - last_report_s > REPORT_INTERVAL_S:
                state.record_losses(torch.stack(pending_losses).tolist())
                pending_losses, last_report_s = [], now_s
                update_progress(state.step, f"loss {np.mean(state.losses[-20:]):.4g}")
                is_save_due = is_finished or now_s - last_save_s > CHECKPOINT_INTERVAL_S
                if checkpoint_path and distributed.get_rank() == 0 and is_save_due:
                    state.save(checkpoint_path)
                    last_save_s = time.monotonic()

    with torch.no_grad():
        for parameter, ema_parameter in zip(parameters, state.ema_parameters, strict=False):
            parameter.copy_(ema_parameter)
    model.cpu().eval()
    return state.losses


def set_seed(seed: int, device: torch.device) -> None:
    # torch.manual_seed is slower: it formats a stack trace for each unavailable device type.
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


class _TrainingState:
    """The state needed to resume a run. It excludes frozen weights, of which a teacher has up to 10^9."""

    def __init__(self, model: nn.Module, parameters: list[nn.Parameter], schedule: Schedule) -> None:
        self.schedule, self.parameters = schedule, parameters
        self.tensors = [tensor.detach() for tensor in (*parameters, *model.buffers())]
        if distributed.get_world_size() > 1:
            initial_tensors = distributed.run_on_rank_zero(lambda: [tensor.cpu() for tensor in self.tensors])
            _copy_tensors(self.tensors, initial_tensors)
        self.optimizer = torch.optim.AdamW(parameters, weight_decay=schedule.weight_decay, fused=True)
        self.ema_parameters = [parameter.detach().clone() for parameter in parameters] if schedule.ema else []
        self.step = 0
        self.losses: list[float] = []

    @torch.no_grad()
    def apply_gradients(self) -> None:
        schedule, world_size = self.schedule, distributed.get_world_size()
        if schedule.clip_norm:
            nn.utils.clip_grad_norm_(self.parameters, schedule.clip_norm)
        self.optimizer.param_groups[0]["lr"] = schedule.compute_learning_rate(self.step)
        self.optimizer.step()
        self.optimizer.zero_grad()
        if schedule.ema:
            # An arithmetic mean until the EMA weight is larger, so initial weights do not bias a short run.
            update_count = max(0, self.step - schedule.ema_after) // world_size
            weight = max(1 - schedule.ema, 1 / (update_count + 1))
            torch._foreach_lerp_(self.ema_parameters, self.tensors[: len(self.ema_parameters)], weight)
        self.step = min(self.step + world_size, schedule.steps)

    def record_losses(self, losses: list[float]) -> None:
        if not np.isfinite(losses).all():
            raise EdgeAsdError(
                f"Training diverged by step {self.step}: the loss is NaN or inf. "
                f"Try a learning rate below {self.schedule.learning_rate:g} or another seed."
            )
        self.losses += losses

    def _get_identity(self) -> dict[str, Any]:
        return {"schedule": asdict(self.schedule), "shapes": [list(tensor.shape) for tensor in self.tensors]}

    def save(self, path: Path) -> None:
        checkpoint = {
            "version": CHECKPOINT_VERSION,
            "identity": self._get_identity(),
            "step": self.step,
            "losses": self.losses,
            "tensors": self.tensors + self.ema_parameters,
            "optimiser": self.optimizer.state_dict(),
        }
        path.parent.mkdir(parents=True, exist_ok=True)
        with atomic_write(path) as file:
            torch.save(checkpoint, file)

    def load(self, path: Path) -> None:
        try:
            checkpoint = torch.load(path, map_location="cpu", weights_only=True)
            version = checkpoint["version"]
        except Exception as error:
            raise EdgeAsdError(f"{path} is not a readable checkpoint. Delete it to restart.") from error
        if version != CHECKPOINT_VERSION:
            raise EdgeAsdError(
                f"{path} was written by a newer edge-asd: its version is {version}, expected "
                f"{CHECKPOINT_VERSION}. Upgrade, or delete it to restart."
            )
        if checkpoint["identity"] != self._get_identity():
            raise EdgeAsdError(
                f"{path} belongs to a run with other settings: its schedule or tensor shapes differ. "
                "Delete it to restart."
            )
        _copy_tensors(self.tensors + self.ema_parameters, checkpoint["tensors"])
        self.optimizer.load_state_dict(checkpoint["optimiser"])
        self.step, self.losses = checkpoint["step"], checkpoint["losses"]


def _copy_tensors(targets: list[Tensor], sources: list[Tensor]) -> None:
    for target, source in zip(targets, sources, strict=True):
        target.copy_(source)
