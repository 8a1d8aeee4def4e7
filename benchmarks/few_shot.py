"""The gain from 1, 3 and 5 fault examples: on the device, and for the CVAE with its Gaussian mixture.

    python -m benchmarks.few_shot DATA [--seeds 3] [--cvae-steps N] [--adapt-steps N] [--cvae REGEX]

Noise from DATA/trainable/esc10 is added in steps of 3 dB until the recall of the unadapted embedded model is
below 50 %. Calibration and examples use one half of the noises, and tests the other half. The seed selects
the examples and the test noise. Examples and test clips are disjoint. "Recall" is the percentage of fault
clips that score above all normal clips but one. "Other faults" is the change in AUC on synthetic faults.
"""

import argparse
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from edge_asd.audio import RATE_HZ, files, synthetic
from edge_asd.detector import score_clip
from edge_asd.evaluation.metrics import compute_auc
from edge_asd.models.loader import load_model
from edge_asd.scoring.fitting.bank import fit_clips, fit_known_faults
from edge_asd.scoring.references import Reference

CLIP_SAMPLES, SHOT_COUNTS = 10 * RATE_HZ, (1, 3, 5)


@dataclass(frozen=True)
class Case:
    """Arrays are (n, CLIP_SAMPLES). peers: normal clips of the examples' machine, if that is another unit."""

    name: str
    calibration: np.ndarray
    examples: np.ndarray
    normal: np.ndarray
    fault: np.ndarray
    peers: np.ndarray = ()


def iter_cases(data_directory):
    def load_clips(relative_path):
        recordings = [
            files.read(path, 1)[:, 0] for path in files.find_audio([data_directory / relative_path])
        ]
        trimmed = [audio[: len(audio) // CLIP_SAMPLES * CLIP_SAMPLES] for audio in recordings]
        return np.concatenate(trimmed).reshape(-1, CLIP_SAMPLES)

    calibration, normal, fault = (
        load_clips(f"stream/gear_{split}.flac") for split in ("calibration", "normal", "fault")
    )
    yield Case("Gear", calibration, fault[:8], normal[:100], np.tile(fault[9:], (3, 1)))
    normal, fault = (load_clips(f"machines/valve_dcase23/{label}") for label in ("normal", "anomaly"))
    yield Case("DCASE valve", normal[::2], fault[::2], normal[1::2], fault[1::2])
    for machine_type in ("fan", "pump", "slider", "valve"):
        peers, examples, normal, fault = (
            load_clips(f"machines/{machine_type}_mimii{unit}/{label}")
            for unit in ("00", "04")
            for label in ("normal", "anomaly")
        )
        yield Case(
            f"MIMII {machine_type}, unit to unit",
            normal[:8],
            examples,
            np.tile(normal[8:], (10, 1)),
            np.tile(fault, (3, 1)),
            peers,
        )


def add_noise(clips, noises, noise_rms, rng):
    def sample_noise():
        sources = (noises[index] for index in rng.integers(len(noises), size=4))
        excerpts = (np.resize(np.roll(source, rng.integers(len(source))), CLIP_SAMPLES) for source in sources)
        return synthetic.normalize_rms(sum(excerpts))

    return [
        (clip + noise_rms * 10 ** rng.uniform(-0.15, 0.15) * sample_noise()).astype(np.float32)[:, None]
        for clip in clips
    ]


def make_references(clips, kind):
    return [Reference(f"{kind} {index}", lambda clip=clip: [clip], kind) for index, clip in enumerate(clips)]


def score_clips(model, bank, clips):
    return np.array([score_clip(model, bank, clip) for clip in clips])


def compute_recall_percent(normal_scores, fault_scores):
    return 100 * np.mean(fault_scores > np.sort(normal_scores)[-2])


def find_noise_level(model, case, training_noises, test_noises):
    """Return the noise RMS for a recall under 50 %, the case with noisy reference clips, and its bank."""
    for snr_db in range(12, -31, -3):
        noise_rms, rng = case.calibration.std() * 10 ** (-snr_db / 20), np.random.default_rng(1000)
        calibration = add_noise(case.calibration, training_noises, noise_rms, rng)
        bank = fit_clips(model, make_references(calibration, "normal"))
        test_sets = (add_noise(clips, test_noises, noise_rms, rng) for clips in (case.normal, case.fault))
        if compute_recall_percent(*(score_clips(model, bank, clips) for clips in test_sets)) < 50:
            break
    name = f"{case.name}, {snr_db} dB, {100 / len(case.normal):.0f} %"
    peers = add_noise(case.peers, training_noises, noise_rms, rng)
    return noise_rms, replace(case, name=name, calibration=calibration, peers=peers), bank


def make_device_system(model, bank, case):
    """A system maps (examples, seed) to a function that scores clips."""

    def adapt_bank(examples, seed):
        references = make_references(examples, "fault") + make_references(case.peers, "peer")
        adapted_bank = fit_known_faults(model, bank, references)
        return lambda clips: score_clips(model, adapted_bank, clips)

    return adapt_bank


def make_cvae_systems(case, args):
    from edge_asd_export.cvae.adaptation import adapt_cvae  # Loads torch, which --cvae can make unnecessary.
    from edge_asd_export.cvae.training import fit_mixture, train_cvae

    normal_clips = [*case.calibration, *case.peers]
    regularised = train_cvae(normal_clips, steps=args.cvae_steps)

    def make_system(network):
        def adapt_network(examples, seed):
            if not examples:
                return network.score
            return adapt_cvae(network, normal_clips, examples, seed, args.adapt_steps).score

        return adapt_network

    return {
        "CVAE": make_system(regularised),
        "CVAE, unregularised": make_system(fit_mixture(regularised, normal_clips, 0)),
    }


def evaluate_system(adapt_system, examples, test_sets, seed):
    """Return the recall for 0 and each of SHOT_COUNTS examples, then the AUC change on the other faults."""
    recalls, other_aucs = [], []
    for shot_count in (0, *SHOT_COUNTS):
        score = adapt_system(examples[:shot_count], seed)
        normal_scores = score(test_sets["normal"])
        recalls.append(compute_recall_percent(normal_scores, score(test_sets["fault"])))
        if shot_count in (0, SHOT_COUNTS[-1]):
            other_aucs.append(100 * compute_auc(normal_scores, score(test_sets["other"])))
    return [*recalls, other_aucs[1] - other_aucs[0]]


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--cvae-steps", type=int)
    parser.add_argument("--adapt-steps", type=int, default=300)
    parser.add_argument("--cvae", default="", help="also run the CVAE on the cases that match this regex")
    args = parser.parse_args()
    model = load_model()
    print("| Data | System | Recall, unadapted | 1 example | 3 | 5 | Other faults, with 5 |")
    print("|---" * 7 + "|")
    noises = [files.read(path, 1)[:, 0] for path in files.find_audio([args.data / "trainable/esc10"])]
    noises = [synthetic.normalize_rms(np.trim_zeros(noise)) for noise in noises]
    training_noises, test_noises = noises[::2], noises[1::2]
    for clean_case in iter_cases(args.data):
        noise_rms, case, bank = find_noise_level(model, clean_case, training_noises, test_noises)
        systems = {"On the device": make_device_system(model, bank, case)}
        if re.search(args.cvae, case.name):
            systems |= make_cvae_systems(case, args)
        results = {name: [] for name in systems}
        for seed in range(args.seeds):
            rng = np.random.default_rng(seed)
            clean_examples = rng.permutation(case.examples)[: max(SHOT_COUNTS)]
            examples = add_noise(clean_examples, training_noises, noise_rms, rng)
            fault_rms = np.hypot(noise_rms, case.normal.std()) / 4
            other_faults = [
                clip
                + fault_rms * synthetic.generate_fault(synthetic.FAULTS[index % 4], 10, 100 * seed + index)
                for index, clip in enumerate(case.normal[:32])
            ]
            clean_sets = {"normal": case.normal, "fault": case.fault, "other": other_faults}
            test_sets = {
                label: add_noise(clips, test_noises, noise_rms, rng) for label, clips in clean_sets.items()
            }
            for name, adapt_system in systems.items():
                results[name].append(evaluate_system(adapt_system, examples, test_sets, seed))
        for name, seed_results in results.items():
            *recalls, auc_change = np.mean(seed_results, axis=0)
            cells = case.name, name, *(f"{recall:.0f} %" for recall in recalls), f"{auc_change:+.1f}"
            print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
