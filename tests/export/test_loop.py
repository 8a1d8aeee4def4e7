import os
import subprocess
import sys

import pytest
import torch
from torch import nn

from edge_asd.errors import EdgeAsdError
from edge_asd_export.training import loop
from edge_asd_export.training.loop import Schedule, train_model

SCHEDULE = Schedule(30, 0.05, warmup_steps=5, cosine=True, clip_norm=1.0, ema=0.8, ema_after=10)


def make_network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 1))


def compute_regression_loss(model, step):
    inputs = torch.randn(32, 3, device=model[0].weight.device)
    return (model(inputs)[:, 0] - inputs.sum(1)).square().mean()


def assert_equal_weights(actual, expected):
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_training_reduces_the_loss_and_is_determined_by_the_seed():
    first, same_seed, other_seed = make_network(), make_network(), make_network()
    losses = train_model(first, compute_regression_loss, SCHEDULE)
    assert train_model(same_seed, compute_regression_loss, SCHEDULE) == losses
    assert (
        train_model(other_seed, compute_regression_loss, Schedule(**{**vars(SCHEDULE), "seed": 1})) != losses
    )
    assert len(losses) == 30
    assert losses[-1] < losses[0] / 4
    assert not first.training


def test_resumed_run_equals_an_uninterrupted_run(tmp_path, monkeypatch):
    monkeypatch.setattr(loop, "CHECKPOINT_INTERVAL_S", 0)
    monkeypatch.setattr(loop, "REPORT_INTERVAL_S", 0)
    steps = []

    def compute_loss_with_interrupt(model, step):
        steps.append(step)
        if len(steps) == 18:
            raise KeyboardInterrupt
        return compute_regression_loss(model, step)

    uninterrupted, resumed = make_network(), make_network()
    losses = train_model(uninterrupted, compute_regression_loss, SCHEDULE)
    with pytest.raises(KeyboardInterrupt):
        train_model(make_network(), compute_loss_with_interrupt, SCHEDULE, tmp_path / "run.pt")
    assert train_model(resumed, compute_loss_with_interrupt, SCHEDULE, tmp_path / "run.pt") == losses
    assert steps == [*range(18), *range(17, 30)]
    assert_equal_weights(resumed, uninterrupted)


def test_mismatched_newer_or_corrupt_checkpoint_is_rejected(tmp_path):
    path = tmp_path / "run.pt"
    train_model(make_network(), compute_regression_loss, Schedule(2), path)
    with pytest.raises(EdgeAsdError, match="other settings"):
        train_model(make_network(), compute_regression_loss, Schedule(3), path)
    torch.save({"version": 2}, path)
    with pytest.raises(EdgeAsdError, match="newer"):
        train_model(make_network(), compute_regression_loss, Schedule(2), path)
    path.write_bytes(b"truncated")
    with pytest.raises(EdgeAsdError, match="not a readable checkpoint"):
        train_model(make_network(), compute_regression_loss, Schedule(2), path)


def test_frozen_weights_are_not_updated():
    model = make_network()
    model[0].requires_grad_(False)
    train_model(model, compute_regression_loss, SCHEDULE)
    assert_equal_weights(model[0], make_network()[0])


def test_ema_weights_follow_the_decay():
    model, weight_history = nn.Linear(1, 1, bias=False), []

    def compute_negative_weight(model, step):
        weight_history.append(model.weight.item())
        return -model.weight.sum()

    train_model(model, compute_negative_weight, Schedule(6, 1.0, weight_decay=0, ema=0.5, ema_after=2))
    expected = weight_history[3]
    for weight in (weight_history[4], weight_history[5], weight_history[5] + 1):
        expected = (expected + weight) / 2
    assert model.weight.item() == pytest.approx(expected, abs=1e-5)


def test_nan_loss_raises_without_saving_a_checkpoint(tmp_path):
    with pytest.raises(EdgeAsdError, match="diverged"):
        train_model(
            make_network(),
            lambda model, step: compute_regression_loss(model, step) * torch.nan,
            SCHEDULE,
            tmp_path / "run.pt",
        )
    assert not list(tmp_path.iterdir())


TWO_PROCESS_SCRIPT = """
import os, sys, torch
from edge_asd_export.training.loop import Schedule, train_model
torch.manual_seed(int(os.environ["RANK"]))
model = torch.nn.Linear(3, 1)
inputs = torch.linspace(-1, 2, 60).reshape(20, 3)
train_model(model, lambda model, step: model(inputs[step]).square().sum(), Schedule(20, 0.05))
torch.save(model.state_dict(), f"{sys.argv[1]}/{os.environ['RANK']}.pt")
"""


def test_two_processes_match_one_process_with_twice_the_batch_size(tmp_path):
    (tmp_path / "run.py").write_text(TWO_PROCESS_SCRIPT)
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    environment = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}  # Each rank would need its own GPU.
    subprocess.run(
        [*torchrun, "--nproc-per-node=2", tmp_path / "run.py", tmp_path], check=True, env=environment
    )
    torch.manual_seed(0)
    model = nn.Linear(3, 1)
    inputs = torch.linspace(-1, 2, 60).reshape(10, 2, 3)
    train_model(
        model,
        lambda model, step: model(inputs[step]).square().mean(),
        Schedule(10, 0.05),
        device=torch.device("cpu"),
    )
    for rank in (0, 1):
        torch.testing.assert_close(torch.load(tmp_path / f"{rank}.pt"), model.state_dict())
