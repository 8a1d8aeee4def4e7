"""Trains the embedded network, and reads and writes its model directory."""

from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor

from edge_asd.errors import EdgeAsdError
from edge_asd.models.frontend.embedded import FINE_BIN_COUNT, FRAME_COUNT, MEL_COUNT
from edge_asd.models.manifest import Manifest
from edge_asd.utils.files import PARTIAL_SUFFIX, commit_file
from edge_asd.utils.progress import print_status, report_step_progress
from edge_asd_export.embedded.network import (
    FINE_INPUT_COUNT,
    HOP_CHANNELS,
    VIEW_COUNT,
    EmbeddedNetwork,
    WindowNetwork,
)
from edge_asd_export.embedded.objective import TorchOps, build_examples, compute_window_loss
from edge_asd_export.graphs import trace_module
from edge_asd_export.packaging import finalize_model, read_fp32_manifest, stage_directory
from edge_asd_export.simulation import SceneSimulator
from edge_asd_export.simulation.signals import generate_signal_pool
from edge_asd_export.training import distributed
from edge_asd_export.training.loop import Schedule, set_seed, train_model

# Graph name -> (input shapes without the batch axis, output names).
_GRAPH_SIGNATURES: dict[str, tuple[dict[str, tuple[int, ...]], list[str]]] = {
    "hop": ({"frames": (2, FRAME_COUNT, MEL_COUNT)}, ["cleaned", "pooled"]),
    "window": (
        {
            "fine": (FINE_INPUT_COUNT, FINE_BIN_COUNT),
            "views": (3 * VIEW_COUNT, MEL_COUNT),
            "hidden": (3 * HOP_CHANNELS, MEL_COUNT),
        },
        ["clean_views", "clean_fine"],
    ),
}
# Signals and rooms are generated once, and each is reused for this many cached scenes.
_SCENES_PER_SIGNAL, _SCENES_PER_ROOM = 50, 100
# They are generated on the CPU while a GPU is idle. These limits also bound their memory, to 5.5 GB.
_MAX_SIGNAL_COUNT, _MAX_ROOM_COUNT = 3000, 2000
_HALL_FRACTION = 0.4
# Simulating a scene costs far more than a WindowNetwork training pass over it.
_EPOCH_COUNT, _STEPS_PER_JOINT_STEP = 6, 8
_BATCHES_PER_SHARD, _SOURCES_PER_ROOM = 24, 4
# A CPU is fastest on one room's scenes. A GPU needs hundreds to amortise its kernel launches.
_MAX_ROOMS_PER_GPU_BATCH, _GPU_BYTES_PER_ROOM = 32, 2**30
# Used cyclically. The short ones are for `evaluate`, which accepts clips shorter than a window.
_SCENE_DURATIONS_S = (10, 10, 10, 6, 10, 10, 10, 3)


@dataclass(frozen=True)
class TrainingSettings:
    """The field names are stored in the manifest's provenance. batch: scenes per step."""

    steps: int
    batch: int
    seed: int

    @property
    def scene_count(self) -> int:
        return max(self.batch, self.steps * self.batch // _EPOCH_COUNT)


def train_network(
    machines: Sequence[np.ndarray],
    noises: Sequence[np.ndarray],
    initial_model_directory: Path | None,
    settings: TrainingSettings,
    work_directory: Path,
) -> EmbeddedNetwork:
    """Train on mixtures of the recordings and of synthetic signals.

    Both networks first train jointly. HopNetwork is then frozen, and WindowNetwork trains on cached examples.

    initial_model_directory: the model to fine-tune, at a tenth of the learning rate, or None.
    """
    seed, device = settings.seed, distributed.get_device()
    torch.manual_seed(seed)
    network = load_network(initial_model_directory) if initial_model_directory else EmbeddedNetwork()
    ops = TorchOps(device)

    @cache  # Lazy, because a resumed run may not simulate any scene.
    def get_simulator() -> SceneSimulator:
        signal_count = min(settings.scene_count // _SCENES_PER_SIGNAL + 2, _MAX_SIGNAL_COUNT)
        room_count = min(settings.scene_count // _SCENES_PER_ROOM + 3, _MAX_ROOM_COUNT)
        print_status(f"Generating {2 * signal_count} signals and {room_count} rooms")
        machine_signals = generate_signal_pool(machines, signal_count, seed, is_noise=False)
        noise_signals = generate_signal_pool(noises, signal_count, seed, is_noise=True)
        return SceneSimulator(
            machine_signals,
            noise_signals,
            seed,
            room_count,
            device,
            augment=True,
            hall_fraction=_HALL_FRACTION,
        )

    def build_schedule(steps: int) -> Schedule:
        return Schedule(
            steps,
            learning_rate=3e-4 if initial_model_directory else 3e-3,
            warmup_steps=steps // 30,
            cosine=True,
            weight_decay=0.05,
            clip_norm=1.0,
            mixed_precision=False,  # Levels near 100 dB need a resolution of 0.1 dB.
            seed=seed,
        )

    def compute_joint_loss(network: EmbeddedNetwork, step: int) -> Tensor:
        batch_size, duration_s = -(-settings.batch // 2), (5, 10, 3)[step % 3]
        scenes = get_simulator().generate_batch(step, batch_size, duration_s, sources_per_room=2)
        examples, hop_loss = build_examples(network.hop, scenes, ops)
        return hop_loss + compute_window_loss(network.window, examples)

    joint_steps = -(-settings.steps // _STEPS_PER_JOINT_STEP)
    train_model(
        network, compute_joint_loss, build_schedule(joint_steps), work_directory / "joint.pt", "Both networks"
    )

    scenes_per_batch = _choose_scenes_per_batch(settings.scene_count, device)

    @torch.no_grad()
    def simulate_examples(step: int) -> dict[str, Tensor]:
        set_seed(seed + step, device)
        duration_s = _SCENE_DURATIONS_S[step % len(_SCENE_DURATIONS_S)]
        scenes = get_simulator().generate_batch(
            joint_steps + step, scenes_per_batch, duration_s, _SOURCES_PER_ROOM
        )
        return build_examples(network.hop.to(device), scenes, ops)[0]

    shard_paths = distributed.run_on_rank_zero(
        lambda: _write_shards(simulate_examples, settings.scene_count, scenes_per_batch, work_directory)
    )
    get_simulator.cache_clear()
    dataset = _load_shards(shard_paths, device)

    def compute_cached_loss(network: WindowNetwork, step: int) -> Tensor:
        indices = torch.randint(len(dataset["fine"]), (settings.batch,), device=device)
        return compute_window_loss(
            network, {name: values[indices].float() for name, values in dataset.items()}
        )

    schedule = build_schedule(settings.steps)
    train_model(network.window, compute_cached_loss, schedule, work_directory / "window.pt", "Window network")
    return network.cpu()


def _choose_scenes_per_batch(scene_count: int, device: torch.device) -> int:
    """Return the number of scenes per simulator call, which is the same in every run on one GPU model."""
    scenes_per_room = _SOURCES_PER_ROOM**2
    if device.type != "cuda":
        return scenes_per_room
    memory_limit = torch.cuda.get_device_properties(device).total_memory // 2 // _GPU_BYTES_PER_ROOM
    duration_limit = scene_count // (scenes_per_room * len(_SCENE_DURATIONS_S))  # Each duration is used.
    return scenes_per_room * max(1, min(_MAX_ROOMS_PER_GPU_BATCH, memory_limit, duration_limit))


def _write_shards(
    simulate_examples: Callable[[int], dict[str, Tensor]],
    scene_count: int,
    scenes_per_batch: int,
    work_directory: Path,
) -> list[Path]:
    """Cache the examples of `scene_count` scenes in FP16 files, skipping those that an earlier run wrote."""
    step_count, paths = -(-scene_count // scenes_per_batch), []
    pending_write: Future[None] | None = None
    with report_step_progress("Simulating", step_count) as update_progress, ThreadPoolExecutor(1) as writer:
        for start in range(0, step_count, _BATCHES_PER_SHARD):
            paths.append(path := work_directory / f"scenes-{scenes_per_batch}-{start}.pt")
            stop = min(start + _BATCHES_PER_SHARD, step_count)
            if not path.exists():
                batches = [simulate_examples(step) for step in range(start, stop)]
                shard = {
                    name: torch.cat([batch[name] for batch in batches]).half().cpu() for name in batches[0]
                }
                if pending_write:
                    pending_write.result()
                pending_write = writer.submit(_save_shard, shard, path)
            update_progress(stop, "")
        if pending_write:
            pending_write.result()
    return paths


def _save_shard(shard: dict[str, Tensor], path: Path) -> None:
    torch.save(shard, partial_path := path.with_name(path.name + PARTIAL_SUFFIX))
    commit_file(partial_path, path)


def _load_shards(paths: Sequence[Path], device: torch.device) -> dict[str, Tensor]:
    """Concatenate the shards on `device`. They are memory-mapped, so no second copy is allocated."""
    shards = [torch.load(path, weights_only=True, mmap=True) for path in paths]
    sizes = [len(shard["fine"]) for shard in shards]
    dataset = {
        name: values.new_empty((sum(sizes), *values.shape[1:]), device=device)
        for name, values in shards[0].items()
    }
    for name, values in dataset.items():
        for destination, shard in zip(values.split(sizes), shards, strict=True):
            destination.copy_(shard[name])
    return dataset


def write_model(network: EmbeddedNetwork, output_directory: Path, provenance: dict[str, object]) -> None:
    manifest = Manifest(
        name="embedded",
        shape="streaming",
        members=[f"{name}.onnx" for name in _GRAPH_SIGNATURES],
        channels=2,
        distance="euclidean",
        method="multi_view",
        provenance=provenance,
    )
    with stage_directory(output_directory) as directory:
        for name, (input_shapes, output_names) in _GRAPH_SIGNATURES.items():
            inputs = {key: torch.zeros(2, *shape) for key, shape in input_shapes.items()}
            trace_module(network.get_submodule(name), inputs, output_names, directory / f"{name}.onnx")
        finalize_model(directory, manifest)


def load_network(model_directory: Path) -> EmbeddedNetwork:
    """Restore the network from a model's ONNX initialisers, whose names are the state_dict keys."""
    if (shape := read_fp32_manifest(model_directory).shape) != "streaming":
        raise EdgeAsdError(
            f"{model_directory} is not an embedded model: its shape is {shape!r}, expected 'streaming'. "
            "Pass --start a model from train-embedded."
        )
    network = EmbeddedNetwork()
    for name in _GRAPH_SIGNATURES:
        graph = onnx.load(model_directory / f"{name}.onnx").graph
        initializers = {tensor.name: tensor for tensor in graph.initializer}
        module = network.get_submodule(name)
        module.load_state_dict(
            {key: torch.tensor(numpy_helper.to_array(initializers[key])) for key in module.state_dict()}
        )
    return network
