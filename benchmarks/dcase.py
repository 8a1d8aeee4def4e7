"""Accuracy on complete DCASE task 2 sections, beside the baseline autoencoder.

    python -m benchmarks.dcase {clips,stream,speeds} ROOT [--baseline]

ROOT holds <machine>/train and <machine>/test, with domain, label and attributes in the file names.

clips: the official score of the sections with a target domain, and the mean AUC and pAUC of the others.
stream: calibrates on every third source-domain training clip, joined into one recording by attribute. It then
monitors the other training clips, the normal test clips and the anomalies. The margin is the percentage of
the anomalies in alarm, less that of the normal test clips. The baseline gets the same threshold rule, and
alarms while two consecutive clips exceed it.
speeds: for sections with a `vel` attribute, calibrates without one speed at a time and monitors that speed.
"""

import argparse
import re
from collections import defaultdict
from pathlib import Path

import numpy as np
import soxr

from benchmarks.baseline import train_baseline
from edge_asd.api import Listener
from edge_asd.audio import RATE_HZ
from edge_asd.audio.files import read
from edge_asd.evaluation.clips import SectionResult, evaluate_sections
from edge_asd.evaluation.layout import find_sections
from edge_asd.evaluation.metrics import compute_auc, compute_pauc
from edge_asd.evaluation.summary import summarize_results
from edge_asd.models.loader import load_model
from edge_asd.scoring.threshold import fit_threshold

BASELINE_STEPS, CLIP_S = 3000, 10


def list_test_clips(section):
    return [clip for clips in section.tests.values() for clip in clips]


def select_source_clips(clips, label="normal"):
    return [clip for clip in clips if clip.domain != "target" and clip.label == label]


def iter_audio(clips):
    """Clips with equal attributes are consecutive, as an operating mode is."""
    for clip in sorted(clips, key=lambda clip: re.split(r"_\d{4}_", clip.path.stem)[-1]):
        yield read(clip.path, 1)


def score_baseline(section):
    baseline = train_baseline(list(iter_audio(section.train)), BASELINE_STEPS)
    return SectionResult(
        section, {clip: baseline.score_clip(read(clip.path, 1)) for clip in list_test_clips(section)}
    )


def report_clips(sections, use_baseline):
    results = list(
        map(score_baseline, sections) if use_baseline else evaluate_sections(load_model(), sections)
    )
    shifted = [result for result in results if any(clip.domain == "target" for clip in result.scores)]
    metrics = []
    for result in (result for result in results if result not in shifted):
        scores = [
            [score for clip, score in result.scores.items() if clip.label == label]
            for label in ("normal", "anomaly")
        ]
        metrics.append((compute_auc(*scores), compute_pauc(*scores)))
    if shifted:
        print(f"Official score: {summarize_results(shifted).official_score:.3f}")
    if metrics:
        print("Without a domain shift: AUC {:.3f}, pAUC {:.3f}".format(*np.mean(metrics, axis=0)))


def fit_monitor(clips):
    """Return a function from clips to their alarm state in each second."""
    listener = Listener.fit(np.concatenate(list(iter_audio(clips))), RATE_HZ)
    return lambda audio: np.array([window.alarm for window in listener.score_blocks(audio, RATE_HZ)])


def fit_baseline_monitor(clips):
    held_out, training = clips[::4], [clip for index, clip in enumerate(clips) if index % 4]
    baseline = train_baseline(list(iter_audio(training)), BASELINE_STEPS)
    threshold = fit_threshold(
        np.array([*map(baseline.score_clip, iter_audio(held_out))]), CLIP_S * len(clips), 1
    )

    def compute_alarms(audio):
        is_high = np.array([*map(baseline.score_clip, audio)]) >= threshold.level
        return (is_high[1:] & is_high[:-1]).repeat(CLIP_S)

    return compute_alarms


def report_stream(sections, use_baseline):
    false_alarm_count, normal_s, margins = 0, 0, []
    for section in sections:
        training, tests = select_source_clips(section.train), list_test_clips(section)
        compute_alarms = (fit_baseline_monitor if use_baseline else fit_monitor)(training[::3])
        recordings = (
            training[1::3] + training[2::3],
            select_source_clips(tests),
            select_source_clips(tests, "anomaly"),
        )
        *normal, anomalous = (compute_alarms(iter_audio(clips)) for clips in recordings)
        count = sum(int((np.diff(alarms.astype(int), prepend=0) > 0).sum()) for alarms in normal)
        false_alarm_count, normal_s = false_alarm_count + count, normal_s + sum(map(len, normal))
        margins.append(100 * (anomalous.mean() - normal[1].mean()))
        shares = f"{normal[1].mean():.0%} | {anomalous.mean():.0%}"
        print(f"| {section.machine} {section.name} | {count} | {shares} |", flush=True)
    print(f"{false_alarm_count} false alarms in {normal_s / 3600:.1f} h; margin {np.mean(margins):.0f}")


def report_speeds(sections):
    print("| Speed | In alarm: calibrated | Calibrated, 2 % faster | Left out of the calibration |")
    for section in sections:
        by_speed = defaultdict(list)
        for clip in select_source_clips(section.train):
            if match := re.search(r"_vel_(\d+)_loc_A", clip.path.stem):
                by_speed[int(match[1])].append(clip)
        if not by_speed:
            continue
        compute_alarms = fit_monitor([clip for clips in by_speed.values() for clip in clips[:18]])
        for speed in sorted(by_speed)[1:-1]:
            others = [clip for other, clips in by_speed.items() if other != speed for clip in clips[:18]]
            audio = list(iter_audio(by_speed[speed][18:42]))
            faster = [soxr.resample(clip, 1.02 * RATE_HZ, RATE_HZ) for clip in audio]
            shares = (compute_alarms(audio), compute_alarms(faster), fit_monitor(others)(audio))
            print(f"| {speed} |", *(f"{alarms.mean():.0%} |" for alarms in shares), flush=True)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("protocol", choices=("clips", "stream", "speeds"))
    parser.add_argument("root", type=Path)
    parser.add_argument("--baseline", action="store_true", help="measure the baseline autoencoder instead")
    arguments = parser.parse_args()
    sections = find_sections(arguments.root)
    if arguments.protocol == "speeds":
        report_speeds(sections)
    else:
        (report_clips if arguments.protocol == "clips" else report_stream)(sections, arguments.baseline)


if __name__ == "__main__":
    main()
