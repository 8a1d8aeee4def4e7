import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import soxr
from hypothesis import given, settings
from hypothesis import strategies as st

from edge_asd.api import InputError, Listener
from edge_asd.audio import RATE_HZ


@pytest.fixture(scope="module")
def listener(site):
    return Listener.load(state=site.state)


def get_scores(windows):
    return [window.score for window in windows]


def test_arrays_files_and_score_command_agree(cli, site, listener):
    lines = cli("score", site.fault, "--json", "--state", site.state).stdout.splitlines()
    expected = pytest.approx([json.loads(line)["score"] for line in lines], abs=1e-4)
    assert get_scores(listener.score_file(str(site.fault))) == expected
    assert get_scores(listener.score(site.audio["fault"].astype(float), RATE_HZ)) == expected


@pytest.mark.parametrize(("dtype", "full_scale"), [("int16", 2**15), ("int32", 2**31)])
def test_integer_samples_are_scaled(site, listener, dtype, full_scale):
    audio = site.audio["normal"][: 11 * RATE_HZ]
    windows = listener.score((audio * full_scale).round().astype(dtype), RATE_HZ)
    assert get_scores(windows) == pytest.approx(get_scores(listener.score(audio, RATE_HZ)), abs=0.02)


@settings(max_examples=8)
@given(st.lists(st.integers(0, 12 * 44_100), max_size=12))
def test_scores_are_independent_of_block_size(site, listener, split_indices):
    audio = soxr.resample(site.audio["normal"][: 12 * RATE_HZ], RATE_HZ, 44_100)
    windows = listener.score_blocks(np.split(audio, sorted(split_indices)), 44_100)
    assert get_scores(windows) == pytest.approx(get_scores(listener.score(audio, 44_100)), abs=1e-3)


def test_concurrent_streams_are_independent(site, listener):
    window_pairs = zip(listener.score_file(site.fault), listener.score_file(site.normal), strict=False)
    assert [window for _, window in window_pairs] == list(listener.score_file(site.normal))


def test_in_memory_fit_matches_stored_bank(site, listener):
    fitted = Listener.fit(site.audio["calibration"], RATE_HZ)
    expected = get_scores(listener.score_file(site.normal))
    assert get_scores(fitted.score_file(site.normal)) == pytest.approx(expected, abs=0.02)


@pytest.mark.parametrize(
    ("audio", "rate_hz", "expected_text"),
    [
        (np.zeros((2, 160_000)), RATE_HZ, "Transpose"),
        (np.zeros(160_000), RATE_HZ, "has 1 channel"),
        (np.zeros((160_000, 2), "int64"), RATE_HZ, "int64 samples"),
        (np.full((160_000, 2), np.nan), RATE_HZ, "NaN"),
        (np.zeros((0, 2)), RATE_HZ, "too short"),
        (np.zeros((160_000, 2)), 48, "48 Hz"),
    ],
)
def test_invalid_array_raises_input_error(listener, audio, rate_hz, expected_text):
    with pytest.raises(InputError, match=expected_text):
        listener.score(audio, rate_hz)


def test_documented_examples_run(site, tmp_path, monkeypatch, capsys):
    shutil.copytree(site.state, tmp_path / "demo/state")
    shutil.copy(site.calibration, tmp_path / "demo/normal.wav")
    shutil.copy(site.fault, tmp_path / "demo/fault.wav")
    monkeypatch.chdir(tmp_path)
    manual = (Path(__file__).parents[2] / "docs/python.md").read_text()
    exec("\n".join(re.findall(r"```python\n(.*?)```", manual, re.S)), {})
    assert "alarm" in capsys.readouterr().out
