import csv
import json
import os
from pathlib import Path
from statistics import fmean, harmonic_mean

import numpy as np
import pytest
import soundfile
from sklearn.metrics import roc_auc_score

from edge_asd.audio import RATE_HZ
from edge_asd.evaluation.clips import SectionResult
from edge_asd.evaluation.layout import find_sections
from edge_asd.evaluation.summary import summarize_results

DOMAINS, LABELS = ("source", "target"), ("normal", "anomaly")
TRAIN_PATHS = [f"fan/train/section_00_source_train_normal_{index:04}_noAttribute.wav" for index in range(8)]
TEST_PATHS = [
    f"fan/test/section_00_{domain}_test_{label}_{index:04}_spd_28V.wav"
    for domain in DOMAINS
    for label in LABELS
    for index in range(2)
]


def read_csv(path):
    with path.open(newline="") as file:
        return {name: float(value) for name, value in csv.reader(file)}


@pytest.fixture
def evaluator(cli, tmp_path):
    def run_evaluate(root, *options, status=0):
        result = cli("evaluate", root, "--out", tmp_path / "out", *options, status=status)
        return result, {path.name: read_csv(path) for path in (tmp_path / "out").glob("*.csv")}

    return run_evaluate


@pytest.mark.parametrize("channel_count", [1, 2])
def test_eight_training_clips_yield_a_score_and_decision_per_test_clip(
    evaluator, dataset_factory, tmp_path, channel_count
):
    noise_paths = ["fan/supplemental/section_00_noise_0000.wav"]
    result, files = evaluator(
        dataset_factory(
            tmp_path / "dev_data/raw", TRAIN_PATHS + TEST_PATHS + noise_paths, channel_count
        ).parent,
        "--json",
    )
    scores = files["anomaly_score_fan_section_00_test.csv"]
    assert list(scores) == sorted(Path(name).name for name in TEST_PATHS)
    assert files["decision_result_fan_section_00_test.csv"] == {
        name: score >= 1 for name, score in scores.items()
    }
    summary = json.loads(result.stdout)
    assert summary["official_score"] == pytest.approx(1)
    assert summary["sections"][0]["tpr_at_1pct_fpr"] is None
    assert summary["sections"][0]["auc"]["low"] < 0.8


def test_scores_do_not_depend_on_labels_or_core_count(evaluator, dataset_factory, tmp_path, monkeypatch):
    root = dataset_factory(tmp_path / "root", TRAIN_PATHS + TEST_PATHS)
    result, labeled = evaluator(root)
    assert "Official score: 100.00" in result.stdout
    assert "Too few normal clips for TPR at 0.1 % FPR: it needs 1000, and there are 4." in result.stdout
    for index, path in enumerate(sorted(root.glob("fan/test/*"))):
        path.rename(path.with_name(f"section_00_{index:04}.wav"))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
    result, unlabeled = evaluator(root / "fan")
    assert "Official" not in result.stdout
    for name, values in labeled.items():
        assert list(unlabeled[name].values()) == pytest.approx(list(values.values()), abs=1e-4)


def test_invalid_clips_and_sections_are_skipped(evaluator, dataset_factory, tmp_path):
    undersized_paths = ["pump/train/a.wav", "pump/test/b.wav"]
    root = dataset_factory(
        tmp_path / "root",
        [*TRAIN_PATHS, *TEST_PATHS, *undersized_paths, "fan/train/anomaly_1.wav", "fan/test/=1+1.wav"],
        2,
    )
    (root / "fan/train/empty.wav").touch()
    soundfile.write(root / "fan/train/mono.wav", np.zeros(RATE_HZ), RATE_HZ)
    soundfile.write(root / "fan/train/nan.wav", np.full((RATE_HZ, 2), np.nan), RATE_HZ, "FLOAT")
    soundfile.write(root / "fan/test/tiny.wav", np.zeros((99, 2)), RATE_HZ)
    soundfile.write(root / "fan/test/single.wav", np.zeros(RATE_HZ), RATE_HZ)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/anomaly_score_pump_section_00_test.csv").write_text("b.wav,1\n")
    result, files = evaluator(root, status=1)
    for cause in ("empty.wav: is empty", "mono.wav: has 1", "nan.wav: has NaN", "anomaly_1.wav: is labelled"):
        assert cause in result.stderr
    for cause in ("tiny.wav: is too short", "single.wav: has 1", "pump, section_00: Too little"):
        assert cause in result.stderr
    assert "exclude 4 of 12 test clips" in result.stdout
    assert sorted(files) == [
        f"{kind}_fan_section_00_test.csv" for kind in ("anomaly_score", "decision_result")
    ]
    assert set(files["anomaly_score_fan_section_00_test.csv"]) == {
        "./=1+1.wav",
        *(Path(name).name for name in TEST_PATHS),
    }


def test_unknown_layout_error_states_the_expected_layout(evaluator, tmp_path):
    assert "<machine>/test/*.wav" in evaluator(tmp_path, status=1)[0].stderr


def test_mimii_layout_holds_out_the_last_normal_clips(evaluator, dataset_factory, tmp_path):
    normal_paths = [f"fan/id_00/normal/{index:08}.wav" for index in range(10)]
    root = dataset_factory(tmp_path / "root", [*normal_paths, "fan/id_00/anomaly/00000009.wav"])
    (root / "fan/id_00/anomaly").rename(root / "fan/id_00/abnormal")
    result, files = evaluator(root)
    assert list(files["anomaly_score_fan_id_00_section_00_test.csv"]) == [
        "fan/id_00/abnormal/00000009.wav",
        *normal_paths[8:],
    ]
    assert "Official score: 100.00" in result.stdout
    assert result.stderr == (
        "Files of fan_id_00 section_00: 8 normal in fan/id_00/normal/; "
        "2 held-out normal in fan/id_00/normal/; 1 anomalous in fan/id_00/abnormal/\n"
    )


def test_toyadmos_layout_has_a_section_per_case_and_microphone(tmp_path):
    names = [
        f"ToyCar/case1/{directory}/1_ToyCar_case1_{condition}_IND_ch{microphone}_{index:04}.wav"
        for directory, condition in (("NormalSound_IND", "normal"), ("AnomalousSound_IND", "ab01"))
        for microphone in (1, 2)
        for index in range(10)
    ]
    results = make_random_results(tmp_path, [*names, "ToyCar/EnvironmentalNoise_CNT/1.wav"])
    assert [result.section.machine for result in results] == ["ToyCar_case1_ch1", "ToyCar_case1_ch2"]
    for result in results:
        assert [clip.path.parent.name for clip in result.section.train] == ["NormalSound_IND"] * 8
        assert [clip.label for clip in result.scores] == ["normal"] * 2 + ["anomaly"] * 10


def make_random_results(root, names):
    """Create empty files at `names`, and return their sections with random scores."""
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).touch()
    rng, results = np.random.default_rng(0), [SectionResult(section) for section in find_sections(root)]
    for result in results:
        for clip in (clip for clips in result.section.tests.values() for clip in clips):
            result.scores[clip] = rng.normal("anomaly" in clip.path.name)
    return results


def compute_reference_auc(result, name_filter=lambda name: True, max_fpr=None):
    pairs = [
        ("anomaly" in clip.path.name, score)
        for clip, score in result.scores.items()
        if name_filter(clip.path.name)
    ]
    return roc_auc_score(*zip(*pairs, strict=True), max_fpr=max_fpr)


def test_dcase_2020_layout_and_official_score(tmp_path):
    names = [
        f"fan/test/{label}_id_{unit}_{index:08}.wav"
        for label in LABELS
        for unit in ("00", "02")
        for index in range(30)
    ]
    results = make_random_results(tmp_path, [*names, "fan/train/normal_id_00_00000000.wav"])
    assert [(list(result.section.tests), len(result.section.train)) for result in results] == [
        (["id_00"], 1),
        (["id_02"], 0),
    ]
    aucs = [compute_reference_auc(result, max_fpr=max_fpr) for result in results for max_fpr in (None, 0.1)]
    assert summarize_results(results).official_score == pytest.approx(fmean(aucs))


def test_dcase_2021_layout_and_official_score(tmp_path):
    names = [
        f"fan/{domain}_test/section_01_{domain}_test_{label}_{index:04}.wav"
        for domain in DOMAINS
        for label in LABELS
        for index in range(30)
    ]
    [result] = make_random_results(tmp_path, names)
    assert list(result.section.tests) == ["section_01_source_test", "section_01_target_test"]
    aucs = [
        compute_reference_auc(result, lambda name, domain=domain: domain in name, max_fpr)
        for domain in DOMAINS
        for max_fpr in (None, 0.1)
    ]
    assert summarize_results([result]).official_score == pytest.approx(harmonic_mean(aucs))


def test_dcase_2022_domain_auc_uses_anomalies_of_both_domains(tmp_path):
    suffixes = [
        f"{domain}_test_{label}_{index:04}_vel_6.wav"
        for domain in DOMAINS
        for label in LABELS
        for index in range(30)
    ]
    results = make_random_results(
        tmp_path, [f"{machine}/test/section_00_{suffix}" for machine in "ab" for suffix in suffixes]
    )
    aucs = [
        compute_reference_auc(result, lambda name, domain=domain: domain in name or "anomaly" in name)
        for result in results
        for domain in DOMAINS
    ]
    aucs += [compute_reference_auc(result, max_fpr=0.1) for result in results]
    summary = summarize_results(results)
    assert summary.official_score == pytest.approx(harmonic_mean(aucs))
    assert [row.estimates["tpr_at_1pct_fpr"] is not None for row in summary.rows] == [False, False, True]
    estimate = summary.pooled.estimates["aupr"]
    assert estimate.low < estimate.value < estimate.high


def test_directory_name_labels_an_unlabeled_file(tmp_path):
    [result] = make_random_results(
        tmp_path, ["m/test/normal/1.wav", "m/test/Abnormal/2.wav", "m/test/3_normal_load.wav"]
    )
    assert {clip.path.stem[0]: clip.label for clip in result.scores} == {
        "1": "normal",
        "2": "anomaly",
        "3": None,
    }
