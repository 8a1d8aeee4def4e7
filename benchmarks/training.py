"""Training throughput, and the time that `edge-asd-export distill` takes with its defaults.

python benchmarks/training.py [--clips 150] [--throughput-only]
"""

import argparse
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
import torch

from edge_asd.audio import RATE_HZ
from edge_asd.audio.synthetic import Machine
from edge_asd.utils.parallel import get_core_count
from edge_asd_export import students
from edge_asd_export.corpus import ClipDataset, load_corpus
from edge_asd_export.distillation.discriminative import train_classifier
from edge_asd_export.distillation.recipes import DistillationSettings
from edge_asd_export.training import distributed


def measure_clips_per_s(network: students.Student, clips: ClipDataset, batch_size: int, steps: int) -> float:
    """Includes file reads, mixup and input features. An untimed warm-up run covers kernel selection."""
    classes = np.arange(len(clips)) % 8
    train_classifier(network, clips, classes, DistillationSettings(steps=1, batch_size=batch_size), 0)
    start_s = time.monotonic()
    train_classifier(network, clips, classes, DistillationSettings(steps=steps, batch_size=batch_size), 0)
    return batch_size * steps / (time.monotonic() - start_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--clips", type=int, default=150)
    parser.add_argument("--throughput-only", action="store_true")
    args = parser.parse_args()
    on_gpu = distributed.get_device().type == "cuda"
    print(
        torch.cuda.get_device_name()
        if on_gpu
        else f"{get_core_count()} cores, {torch.get_num_threads()} threads"
    )
    with TemporaryDirectory() as temp_directory:
        (clip_directory := Path(temp_directory, "clips")).mkdir()
        for seed in range(args.clips):
            soundfile.write(clip_directory / f"{seed}.flac", Machine().generate_audio(10, seed), RATE_HZ)
        clips = load_corpus(clip_directory, Path(temp_directory)).normal
        batch_size, steps = (64, 40) if on_gpu else (16, 8)
        factories = {"dis_single": students.build_dis_single, "dis_multi": students.build_dis_multi}
        for name, build_student in factories.items():
            throughput = measure_clips_per_s(build_student(), clips, batch_size, steps)
            print(f"{name}: {throughput:.0f} clips/s at batch {batch_size}")
        if args.throughput_only:
            return
        start_s = time.monotonic()
        command = [
            sys.executable,
            "-m",
            "edge_asd_export",
            "distill",
            clip_directory,
            "--out",
            Path(temp_directory, "model"),
        ]
        subprocess.run(command, check=True)
        cpu_s = os.times().children_user + os.times().children_system
        print(f"distill on {args.clips} clips: {time.monotonic() - start_s:.0f} s, {cpu_s:.0f} s of CPU")


if __name__ == "__main__":
    main()
