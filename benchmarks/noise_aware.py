"""A small Transformer with and without noise-aware layers, in held-out rooms and noise.

    python benchmarks/noise_aware.py DATA --work DIR [--stages train,export,tokens,gear]

train     pretrains a small EAT by masked reconstruction, then trains its noise-aware layers, on
          DATA/trainable and synthetic signals in simulated rooms. Under ten minutes of CPU
export    exports both models
tokens    the squared error against the tokens of the clean audio
gear      AUC on the fault in DATA/stream

The test audio is real machines, convolved with DATA/rooms.npz and mixed with DATA/noise at -10 to 10 dB SNR.
"""

import argparse
from functools import partial
from pathlib import Path

import numpy as np
import torch
from accuracy import simulate_noisy_room
from safetensors.torch import load_file, save_file
from scipy.signal import fftconvolve
from torch import Tensor, nn
from torch.nn import functional

from edge_asd.audio import RATE_HZ
from edge_asd.audio.files import find_audio, read
from edge_asd.detector import score_clip
from edge_asd.evaluation.metrics import compute_auc
from edge_asd.models.loader import load_model
from edge_asd_export.packaging import package
from edge_asd_export.simulation import SceneSimulator
from edge_asd_export.simulation.signals import generate_signal_pool
from edge_asd_export.teachers.eat import EAT, PATCH_SIZE
from edge_asd_export.teachers.noise_aware import NoiseAwareEncoder, train_noise_aware
from edge_asd_export.training import distributed
from edge_asd_export.training.loop import Schedule, train_model
from edge_asd_export.validation import fit_clip_bank

# A model and window small enough to train on a CPU. 3 s span 20 patches in time.
WIDTH, DEPTH, HEAD_COUNT, WINDOW_S, TIME_STEPS = 64, 2, 4, 3.0, 20
CLIP_SAMPLES = 10 * RATE_HZ
# (model, input condition). With one channel, the noise-aware model's far input is silent.
CASES = [("plain", "mono"), ("plain", "close-only")]
CASES += [("noise-aware", condition) for condition in ("mono", "close-only", "two-mic")]


def build_small_eat() -> EAT:
    teacher = EAT({"embed_dim": WIDTH, "depth": DEPTH, "num_heads": HEAD_COUNT}, TIME_STEPS * EAT.band_count)
    grid = torch.cartesian_prod(torch.arange(TIME_STEPS), torch.arange(EAT.band_count))
    angles = (grid[..., None] * 100 ** -torch.linspace(0, 1, WIDTH // 4)).flatten(1)
    teacher.positions = nn.Parameter(torch.cat([angles.sin(), angles.cos()], 1)[None], requires_grad=False)
    teacher.window_s, teacher.provenance = WINDOW_S, {}
    return teacher


def pretrain_teacher(teacher: EAT, simulator: SceneSimulator, steps: int, batch_size: int, seed: int) -> None:
    """Train each token to reconstruct its spectrogram patch, with up to 75 % of the patches masked."""
    head = nn.Linear(WIDTH, PATCH_SIZE * PATCH_SIZE)

    def compute_loss(_: nn.Module, step: int) -> Tensor:
        close, _far, clean = simulator.generate_batch(10**6 + step, batch_size // 2, WINDOW_S)
        (frames,) = teacher.compute_inputs(torch.cat([close, clean])[..., None])
        time_steps = frames.shape[1] // PATCH_SIZE
        frames = frames[:, : time_steps * PATCH_SIZE]
        patches = frames.reshape(-1, time_steps, PATCH_SIZE, EAT.band_count, PATCH_SIZE)
        mask_ratio = 0.75 * torch.rand_like(patches[:, :1, :1, :1, :1])
        mask = torch.rand_like(patches[:, :, :1, :, :1]) < mask_ratio
        tokens = teacher(patches.masked_fill(mask, 0).flatten(3).flatten(1, 2))
        return functional.mse_loss(head(tokens).float(), (patches.transpose(2, 3).flatten(3) + 8) / 4)

    schedule = Schedule(steps, 2e-3, warmup_steps=steps // 10, cosine=True, clip_norm=1, seed=seed)
    train_model(nn.ModuleList([teacher, head]), compute_loss, schedule, title="Pretraining")


def train_networks(args: argparse.Namespace) -> None:
    recordings = [read(path, 1)[:, 0] for path in find_audio([args.data / "trainable"])]
    pools = [
        generate_signal_pool(recordings, args.signals, args.seed, is_noise) for is_noise in (False, True)
    ]
    simulator = SceneSimulator(*pools, args.seed, args.signals // 4, distributed.get_device(), augment=True)
    torch.manual_seed(args.seed)
    teacher = build_small_eat()
    pretrain_teacher(teacher, simulator, args.steps // 2, args.batch, args.seed)
    model = NoiseAwareEncoder(teacher)
    get_batch = partial(simulator.generate_batch, batch_size=args.batch, duration_s=WINDOW_S)
    # 20 times the paper's learning rate, for 1/12 of its width and a much shorter run.
    train_noise_aware(model, get_batch, args.steps, args.seed, learning_rate=2e-3)
    save_file(model.state_dict(), args.work / "weights.safetensors")


def load_trained_network(work_directory: Path) -> NoiseAwareEncoder:
    model = NoiseAwareEncoder(build_small_eat())
    model.load_state_dict(load_file(work_directory / "weights.safetensors"))
    return model.eval()


def load_gear_clips(data_directory: Path, split: str) -> np.ndarray:
    audio = read(data_directory / f"stream/gear_{split}.flac", 1)[:, 0]
    return audio[: len(audio) // CLIP_SAMPLES * CLIP_SAMPLES].reshape(-1, CLIP_SAMPLES)


def render_in_room(data_directory: Path, clips: np.ndarray, room: np.ndarray, seed: int) -> list[np.ndarray]:
    noise_paths, rng = sorted((data_directory / "noise").iterdir()), np.random.default_rng(seed)
    return [simulate_noisy_room(clip, room, noise_paths, rng).astype(np.float32) for clip in clips]


def export_models(args: argparse.Namespace) -> None:
    model, room = load_trained_network(args.work), np.load(args.data / "rooms.npz")["responses"][0]
    clips = render_in_room(args.data, load_gear_clips(args.data, "calibration")[:16], room, 0)
    for name, network in (("plain", model.teacher), ("noise-aware", model)):
        print(package([network], args.work / name, clips, name=name).lines())


@torch.no_grad()
def measure_token_error(args: argparse.Namespace) -> None:
    model, errors = load_trained_network(args.work), []
    machines = sorted((args.data / "machines").iterdir())
    for machine, room in zip(machines, np.load(args.data / "rooms.npz")["responses"], strict=False):
        clips = np.stack(
            [read(path, 1)[: model.window_samples, 0] for path in find_audio([machine / "normal"])[:10]]
        )
        early_rir = room[0, 0, : np.abs(room[0, 0]).argmax() + RATE_HZ // 20] / np.linalg.norm(room[0, 0])
        clean = torch.from_numpy(fftconvolve(clips, early_rir[None], axes=1)[:, : clips.shape[1], None])
        noisy = torch.from_numpy(np.stack(render_in_room(args.data, clips, room, len(errors))))
        target = model.teacher.forward_audio(clean.float())
        estimates = (
            model.teacher.forward_audio(noisy),
            model.forward_audio(noisy[..., :1]),
            model.forward_audio(noisy),
        )
        errors.append([functional.mse_loss(estimate, target).item() for estimate in estimates])
    plain, close_only, two_mic = np.mean(errors, axis=0)
    improved_count = sum(machine_errors[2] < machine_errors[0] for machine_errors in errors)
    print(f"token error: plain {plain:.3f}, noise-aware close-only {close_only:.3f}, two-mic {two_mic:.3f}")
    print(f"  two-mic is below plain for {improved_count} of {len(errors)} machines")


def measure_gear_auc(args: argparse.Namespace) -> None:
    room = np.load(args.data / "rooms.npz")["responses"][0]
    splits = [load_gear_clips(args.data, split) for split in ("calibration", "normal", "fault")]
    noisy_splits = [render_in_room(args.data, clips, room, seed) for seed, clips in enumerate(splits)]
    splits_by_condition = {
        "mono": [list(clips[..., None]) for clips in splits],
        "close-only": [[clip[:, :1] for clip in clips] for clips in noisy_splits],
        "two-mic": noisy_splits,
    }
    for name, condition in CASES:
        model, (calibration, *test_splits) = load_model(args.work / name), splits_by_condition[condition]
        bank = fit_clip_bank(model, calibration)
        scores = [[score_clip(model, bank, clip) for clip in clips] for clips in test_splits]
        print(f"gear {name} {condition} {100 * compute_auc(*scores):.1f}", flush=True)


STAGES = {
    "train": train_networks,
    "export": export_models,
    "tokens": measure_token_error,
    "gear": measure_gear_auc,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--stages", default=",".join(STAGES))
    parser.add_argument("--steps", type=int, default=1200, help="training steps of the noise-aware layers")
    parser.add_argument("--batch", type=int, default=12)
    parser.add_argument("--signals", type=int, default=256, help="number of machine and of noise signals")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    args.work.mkdir(parents=True, exist_ok=True)
    for stage in args.stages.split(","):
        STAGES[stage](args)


if __name__ == "__main__":
    main()
