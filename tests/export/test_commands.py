import json
import os
import subprocess
import sys

import numpy as np
import pytest

from edge_asd.audio.synthetic import generate_fault
from edge_asd.evaluation.metrics import compute_auc
from edge_asd.models.manifest import read_manifest
from edge_asd_export.cli import COMMANDS
from edge_asd_export.comparison import ModelResult, add_verdict
from edge_asd_export.distillation import pipeline
from edge_asd_export.training import loop
from edge_asd_export.workspace import open_workspace
from tests.fixtures.broker import wait_until
from tests.fixtures.recordings import (
    make_clip,
    parse_json_lines,
    run_edge_asd_export,
    write_audio,
    write_clips,
)
from tests.fixtures.teachers import write_checkpoint

ENCODER_OPTIONS = ("--window-s", 2.5, "--na-steps", 1, "--na-batch-size", 2)
STUDENT_OPTIONS = ("--recipe", "dis-single", "--window-s", "4.5", "--steps", "2", "--batch-size", "4")


@pytest.fixture(scope="module")
def eat_checkpoint(tmp_path_factory):
    return write_checkpoint("eat", tmp_path_factory.mktemp("teacher"), depth=1)


def test_help_of_every_command_imports_no_numeric_library():
    code = f"""
import sys
from edge_asd_export.cli import main
for arguments in [["--help"], *([name, "--help"] for name in {list(COMMANDS)})]:
    main(arguments, standalone_mode=False)
    assert not {{"torch", "numpy"}} & set(sys.modules), arguments
"""
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_distill_of_a_flat_directory_writes_only_the_model(student_directory):
    manifest = read_manifest(student_directory)
    assert manifest.provenance["labels"] == {"the machine": "16 clips in 4 classes, by k-means"}
    assert (manifest.channels, manifest.rescaling) == (1, "smote")
    assert list(student_directory.parent.iterdir()) == [student_directory]


# Runs the command with os.fork disabled, so that a fork fails even on a host where it would not deadlock.
NO_FORK_PROGRAM = """
import sys
from edge_asd_export.cli import main

def reject_fork(event, arguments):
    if event == "os.fork":
        raise RuntimeError("os.fork was called")

sys.addaudithook(reject_fork)
main()
"""


def run_with_default_threads(*arguments):
    """A child that is forked after torch has used its OpenMP threads deadlocks, unless OMP_NUM_THREADS=1."""
    environment = {name: value for name, value in os.environ.items() if "THREAD" not in name}
    command = [sys.executable, "-c", NO_FORK_PROGRAM, *arguments]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
    assert result.returncode == 0, result.stderr
    return result.stdout


def test_distill_completes_with_default_thread_counts(recordings, tmp_path):
    output = run_with_default_threads(
        "distill", recordings, "--out", tmp_path / "model", "--json", *STUDENT_OPTIONS
    )
    assert json.loads(output)["output_error"] < 1e-4
    assert read_manifest(tmp_path / "model").name == "dis-single"


def test_export_completes_with_default_thread_counts(recordings, eat_checkpoint, tmp_path):
    output = run_with_default_threads("export", eat_checkpoint, recordings, "--out", tmp_path / "model")
    assert "rank correlation" in output
    assert read_manifest(tmp_path / "model").name == "eat"


def test_cvae_completes_with_default_thread_counts(tmp_path):
    recordings = write_clips(tmp_path / "clips", duration_s=10)
    run_with_default_threads("cvae", "train", recordings, "--out", tmp_path / "model", "--steps", "1")
    assert read_manifest(tmp_path / "model").scorer == "direct"


def test_compare_completes_with_default_thread_counts(recordings, student_directory):
    output = run_with_default_threads("compare", recordings, student_directory)
    assert "3 held-out normal clips and 6 synthetic faults" in output
    assert f"{student_directory}* cannot be distinguished, on these clips, from the embedded model" in output


# Runs the command, which saves a checkpoint after the first update and then blocks until it is killed.
BLOCKING_PROGRAM = """
import time
from edge_asd_export.cli import main
from edge_asd_export.training import loop
loop.CHECKPOINT_INTERVAL_S = loop.REPORT_INTERVAL_S = 0
save = loop._TrainingState.save
loop._TrainingState.save = lambda *arguments: (save(*arguments), time.sleep(300))
main()
"""


def test_killed_run_resumes_to_the_weights_of_an_uninterrupted_run(
    recordings, student_directory, distill_command, tmp_path, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # The weights depend on the thread count.
    arguments = ["distill", recordings, "--out", tmp_path / "model", *STUDENT_OPTIONS]
    with subprocess.Popen([sys.executable, "-c", BLOCKING_PROGRAM, *arguments]) as process:
        try:
            wait_until(lambda: list(tmp_path.rglob("*.pt")), 120)
            assert "already writing" in distill_command(tmp_path / "model", status=1).stderr
        finally:
            process.kill()
    assert "resuming at step 1 of 2" in distill_command(tmp_path / "model", *STUDENT_OPTIONS).stderr
    assert read_manifest(tmp_path / "model").sha256 == read_manifest(student_directory).sha256


def test_torchrun_trains_one_model_with_two_processes(recordings, eat_checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # Each rank would need its own GPU.
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    command = ["-m", "edge_asd_export", "distill", recordings, "--out", tmp_path / "model", "--json"]
    options = ["--recipe", "dis-ssl-pl", "--teacher", eat_checkpoint, "--steps", "3", "--window-s", "2.5"]
    result = subprocess.run(
        [*launcher, "--nproc-per-node=2", *command, *options], capture_output=True, text=True
    )
    assert result.returncode == 0, result.stderr
    assert "Training: 6/6" in result.stderr
    assert json.loads(result.stdout)["output_error"] < 1e-4
    assert [path.name for path in tmp_path.iterdir()] == ["model"]


@pytest.mark.parametrize(
    ("recipe", "shape", "channels"),
    [("raw-ssl", "embedding", 1), ("dis", "sequence", 1), ("dis-na", "sequence", 2)],
)
def test_encoder_recipe_writes_the_expected_manifest(
    distill_command, eat_checkpoint, tmp_path, recipe, shape, channels
):
    distill_command(tmp_path / "model", "--recipe", recipe, "--teacher", eat_checkpoint, *ENCODER_OPTIONS)
    manifest = read_manifest(tmp_path / "model")
    assert (manifest.name, manifest.shape, manifest.channels) == (recipe, shape, channels)
    assert manifest.provenance["teacher"]["family"] == "eat"
    assert str(eat_checkpoint.parent) not in manifest.model_dump_json()


@pytest.fixture
def package_calls(monkeypatch):
    """The (networks, provenance) of each call of `package`, which is stubbed to save time."""
    calls = []

    def record_package_call(networks, output_directory, clips, *, name, precision, provenance, hop_s, fuse):
        output_directory.mkdir(parents=True)
        calls.append((networks, provenance))
        return pipeline.Report(str(output_directory), precision, *[0] * 7)

    monkeypatch.setattr(pipeline, "package", record_package_call)
    return calls


def test_dcase_dataset_trains_an_ensemble_on_attributes_and_clusters(
    distill_command, student_directory, tmp_path, package_calls
):
    root, train_pattern = tmp_path / "dev", "train/section_00_source_train_normal_{}"
    for speed in (1, 2):
        write_clips(root / "fan", 4, name=f"{train_pattern}_vel_{speed}.wav", machine=speed)
    for machine, reference_kind in (("pump", "noise"), ("valve", "machine")):
        write_clips(root / machine, 8, name=f"{train_pattern}_noAttribute.wav")
        write_clips(
            root / machine, 4, name=f"supplemental/section_00_{reference_kind}_{{}}.wav", first_seed=8
        )
        write_clips(root / machine, 2, name="test/section_00_source_test_normal_{}.wav")
    options = ("--recipe", "dis-single", "--teacher", student_directory, "--ensemble", 2)
    distill_command(tmp_path / "model", *options, source=root)
    ((networks, provenance),) = package_calls
    assert provenance["labels"] == {
        "fan": "8 clips in 2 classes, by attributes",
        "pump": "8 clips in 2 classes, by k-means after GEVD",
        "valve": "8 clips in 2 classes, by k-means after PCA",
    }
    assert not np.allclose(*(next(network.parameters()).detach() for network in networks))


def test_sweep_writes_a_model_for_each_ratio_that_changes_the_classes(
    distill_command, eat_checkpoint, tmp_path, package_calls
):
    options = ("--sweep", "--recipe", "dis", "--teacher", eat_checkpoint, *ENCODER_OPTIONS, "--json")
    result = distill_command(tmp_path / "sweep", *options)
    model_paths = sorted((tmp_path / "sweep").iterdir())
    assert [path.name for path in model_paths] == ["0.2-percent", "12.8-percent"]
    assert [report["model"] for report in parse_json_lines(result)] == list(map(str, model_paths))
    assert "4 classes" in package_calls[1][1]["labels"]["the machine"]


def test_distill_reports_an_invalid_file_and_trains_on_the_others(distill_command, tmp_path, package_calls):
    source = write_clips(tmp_path / "clips")
    (source / "empty.wav").touch()
    result = distill_command(tmp_path / "model", "--recipe", "dis-single", source=source, status=1)
    assert "empty.wav: is empty" in result.stderr
    assert package_calls[0][1]["recordings"]["clips"] == 16


@pytest.mark.parametrize(
    ("clip_options", "options", "message"),
    [
        ({"count": 5}, (), "Too few clips"),
        ({"count": 0}, (), "holds no WAV"),
        ({"duration_s": 2}, (), "0.wav: is too short"),
        ({}, ("--window-s", 3), "windows of 4.5 s or more"),
        ({}, ("--hop-s", 5), "expected at most --window-s (4.5)"),
        ({}, ("--fuse",), "whole number of seconds"),
        ({}, ("--fuse", "--recipe", "dis"), "but --recipe is dis"),
        ({}, ("--teacher", "missing.pt"), "does not exist"),
        ({}, ("--teacher", "clips/0.wav"), "checkpoint"),
        ({}, ("--recipe", "dis-na"), "Give --teacher"),
        ({}, ("--recipe", "dis-na", "--teacher", "EAT"), "needs two: close and far"),
        ({}, ("--recipe", "dis-multi-machine"), "only one"),
        ({}, ("--recipe", "dis-multi-gt"), "needs attributes"),
        ({}, ("--recipe", "dis-multi-nrft"), "Give --noise or --clean"),
        ({}, ("--recipe", "dis-multi-gt", "--sweep"), "no cluster ratio"),
    ],
)
def test_invalid_input_is_rejected_before_training(
    distill_command, eat_checkpoint, tmp_path, monkeypatch, clip_options, options, message
):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delattr(loop, "_TrainingState")
    (tmp_path / "clips").mkdir()
    (tmp_path / "EAT").symlink_to(eat_checkpoint)
    source = write_clips(tmp_path / "clips", **clip_options)
    assert message in distill_command("model", *options, source=source, status=1).stderr
    assert {path.name for path in tmp_path.iterdir()} == {"clips", "EAT"}


@pytest.mark.parametrize("directory_name", ["model", "model.work"])
def test_existing_directory_is_not_overwritten(distill_command, tmp_path, directory_name):
    existing_file = write_audio(tmp_path / directory_name / "existing.wav", make_clip(0))
    assert "already exists" in distill_command(tmp_path / "model", status=1).stderr
    assert list((tmp_path / directory_name).iterdir()) == [existing_file]


def test_failed_run_keeps_checkpoints_and_removes_scratch_files(tmp_path):
    with pytest.raises(KeyboardInterrupt), open_workspace(tmp_path / "model", {"seed": 0}) as work_directory:
        (work_directory / "run.pt").touch()
        (work_directory / "audio.scratch").touch()
        raise KeyboardInterrupt
    assert list(work_directory.iterdir()) == [work_directory / "run.pt"]


def test_export_accepts_a_checkpoint_and_an_fp32_model(eat_checkpoint, recordings, tmp_path):
    for source, precision in ((eat_checkpoint, "fp32"), (tmp_path / "fp32", "fp16")):
        options = ("--out", tmp_path / precision, "--precision", precision)
        assert "rank correlation" in run_edge_asd_export("export", source, recordings, *options).stdout
        assert read_manifest(tmp_path / precision).precision == precision


def test_compare_ranks_by_real_faults_and_flags_training_set_overlap(student_directory, tmp_path):
    write_clips(tmp_path / "normal", channels=2)
    for seed in range(4):
        audio = make_clip(20 + seed) + 0.05 * generate_fault("leak", 5, seed)[:, None]
        write_audio(tmp_path / f"anomaly/{seed}.wav", audio)
    (result,) = parse_json_lines(run_edge_asd_export("compare", tmp_path, student_directory, "--json"))
    assert (result["normal_clips"], result["fault_clips"], result["synthetic_faults"]) == (3, 4, False)
    rows = {row["model"]: row for row in result["rows"]}
    embedded, distilled = rows["embedded"], rows[str(student_directory)]
    assert result["rows"][0]["auc"] == embedded["auc"] == 100
    assert (embedded["heard"], distilled["heard"]) == (False, True)
    assert all(30 < row["memory_mb"] < 300 for row in (embedded, distilled))


@pytest.mark.parametrize(
    ("separation", "clip_count", "expected"),
    [(3, 40, "better"), (-1, 40, "worse"), (1.1, 40, "inconclusive"), (9, 9, "inconclusive")],
)
def test_verdict_needs_a_significant_auc_gain_and_enough_clips(separation, clip_count, expected):
    noise = np.random.default_rng(0).normal(size=(2, clip_count))
    scores, reference_scores = (noise[0], noise[1] + separation), (noise[0, ::-1], noise[1, ::-1] + 1)
    result = add_verdict(ModelResult("model", "fp32", 0, 0, {}, 0, 0, 0, False), [scores], [reference_scores])
    assert result.verdict == expected
    assert result.auc_gain == pytest.approx(100 * (compute_auc(*scores) - compute_auc(*reference_scores)))
    assert result.auc_gain_interval[0] < result.auc_gain < result.auc_gain_interval[1]
