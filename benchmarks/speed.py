"""CPU per second of audio: `edge-asd score --json` versus the DCASE baseline and Dis-multi, in one run.

    python -m benchmarks.speed [--minutes 10] [--rounds 5]

The audio is two channels of 16-bit WAV at 48 kHz, and the bank is from 30 minutes. All three run on one
core. The baselines read and resample the close channel, and score a 10 s window each second. The cost of
`score` is that of its whole process, minus that on a 10 s file. Each value is the minimum over the rounds.
"""

import argparse
import os
import resource
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import soundfile
import soxr
import torch
from threadpoolctl import threadpool_limits

from benchmarks.baseline import Baseline
from edge_asd.audio import RATE_HZ, files, synthetic
from edge_asd_export.students import build_dis_multi

FILE_RATE_HZ, WINDOW_S = 48_000, 10


def write_recording(path, minutes, seed):
    with soundfile.SoundFile(path, "w", FILE_RATE_HZ, 2, "PCM_16") as file:
        for minute in range(seed, seed + int(np.ceil(minutes))):
            audio = synthetic.simulate_two_microphones(
                synthetic.Machine().generate_audio(60 * min(minutes, 1), minute), seed=minute
            )
            file.write(soxr.resample(audio, RATE_HZ, FILE_RATE_HZ))
    return path


def measure_command_cpu_s(*arguments):
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    subprocess.run([sys.executable, "-m", "edge_asd", *arguments], check=True, stdout=subprocess.DEVNULL)
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    return after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime


def measure_windowed_cpu_ms(path, score_window):
    read_start_s = time.process_time()
    audio = files.read(path, 1)
    read_end_s = time.process_time()
    starts = range(0, len(audio) - WINDOW_S * RATE_HZ + 1, RATE_HZ)
    for start in starts:
        score_window(audio[start : start + WINDOW_S * RATE_HZ])
    return 1000 * (
        (read_end_s - read_start_s) * RATE_HZ / len(audio) + (time.process_time() - read_end_s) / len(starts)
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--minutes", type=int, default=10)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    baseline, student = Baseline.create_random(), build_dis_multi().eval()
    torch.set_num_threads(1)
    with TemporaryDirectory() as temporary_directory, threadpool_limits(1), torch.inference_mode():
        work_directory = Path(temporary_directory)
        measure_command_cpu_s(
            "calibrate",
            "normal",
            write_recording(work_directory / "normal.wav", 30, 0),
            "--state",
            work_directory / "state",
        )
        long_path = write_recording(work_directory / "long.wav", args.minutes, 100)
        minute_path = write_recording(work_directory / "minute.wav", 1, 50)
        short_path = write_recording(work_directory / "short.wav", WINDOW_S / 60, 99)
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
        rounds = [
            (
                *(
                    measure_command_cpu_s("score", "--json", path, "--state", work_directory / "state")
                    for path in (long_path, short_path)
                ),
                measure_windowed_cpu_ms(minute_path, baseline.score_clip),
                measure_windowed_cpu_ms(
                    minute_path, lambda audio: student.forward_audio(torch.from_numpy(audio[None]))
                ),
            )
            for _ in range(args.rounds)
        ]
    total_s, startup_s, baseline_ms, student_ms = np.min(rounds, axis=0)
    edge_asd_ms = 1000 * (total_s - startup_s) / (60 * args.minutes - WINDOW_S)
    print(f"edge-asd score  {edge_asd_ms:6.2f} ms per second of audio, after {startup_s:.2f} s to start")
    print(f"DCASE baseline  {baseline_ms:6.2f} ms: edge-asd takes {edge_asd_ms / baseline_ms:.2f} of it")
    print(f"Dis-multi       {student_ms:6.2f} ms: edge-asd takes 1/{student_ms / edge_asd_ms:.1f} of it")


if __name__ == "__main__":
    main()
