import pytest
import torch

from tests.fixtures.recordings import run_edge_asd_export, write_clips

MINIMAL_TRAINING_OPTIONS = ("--window-s", 4.5, "--steps", 2, "--batch-size", 4)


@pytest.fixture(scope="session", autouse=True)
def single_torch_thread():
    """Idle torch threads spin-wait, which slows concurrent tests."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def recordings(tmp_path_factory):
    return write_clips(tmp_path_factory.mktemp("recordings"), channels=2)


@pytest.fixture(scope="session")
def distill_command(recordings):
    """A function that runs `distill` in this process, with minimal training."""

    def run_distill(output_directory, *options, source=recordings, status=0):
        return run_edge_asd_export(
            "distill", source, "--out", output_directory, *MINIMAL_TRAINING_OPTIONS, *options, status=status
        )

    return run_distill


@pytest.fixture(scope="session")
def student_directory(tmp_path_factory, distill_command):
    output_directory = tmp_path_factory.mktemp("student") / "model"
    distill_command(output_directory, "--recipe", "dis-single")
    return output_directory
