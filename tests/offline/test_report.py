import base64
import io
import json
import os
import shutil
import time

import numpy as np
import pytest
import soundfile
from matplotlib.image import imread

from edge_asd.audio import RATE_HZ
from edge_asd.config.schema import StorageConfig
from edge_asd.messages import Health, Score
from edge_asd.store.banks import BankStore
from edge_asd.store.history import TrendPoint
from edge_asd.store.history_writer import HistoryWriter
from edge_asd_calibration.report import timeline
from edge_asd_calibration.report.media import build_comparison, compute_axis_percent
from tests.fixtures.browser import open_page, start_browser
from tests.fixtures.history import DAY_S, fill_history
from tests.fixtures.payloads import make_condition

MARKUP = "<img src=x onerror=alert(1)> $a_$ \"'&amp; {{7*7}} 泵"
NOTE = "</blockquote></details><script>document.title=1</script>" + "long" * 60
NOW = time.time()


@pytest.fixture(scope="module")
def browser():
    driver = start_browser() or pytest.skip("chromium and chromedriver are not installed")
    with driver:
        yield driver


@pytest.fixture(scope="module")
def state(site, tmp_path_factory):
    """90 days of two machines. The machine named MARKUP has a bank and two evidence clips."""
    state = tmp_path_factory.mktemp("history")
    shutil.copytree(site.state / "banks/machine", state / "banks" / MARKUP)
    nearest = BankStore(state, MARKUP).read_current_version().recordings[0].id, 20
    fields = {"nearest": nearest, "note": NOTE, "resembles": MARKUP, "mark": "fault"}
    fill_history(state, MARKUP, NOW, 90, event_count=6, clip_count=2, audio=site.audio["fault"], **fields)
    fill_history(state, "fan", NOW, 90, event_count=13)
    with HistoryWriter(state, StorageConfig()) as writer:
        event = writer.get_event(f"5-{MARKUP}")
        resolution = {
            "resolved_by": "ben <b>",
            "resolved_at": NOW - DAY_S,
            "action": "replaced",
            "root_cause": MARKUP,
        }
        acknowledgement = {"acknowledged": True, "acknowledged_by": "anna <b>", "acknowledged_at": event.end}
        writer.record_payload(
            event.model_copy(update={"description": "tone at 87 Hz"} | resolution | acknowledgement)
        )
        for minute in range(120):
            condition = make_condition(minute, value=2.5, machine=MARKUP)
            writer.record_payload(condition.model_copy(update={"time": NOW - 60 * (120 - minute)}))
    return state


@pytest.fixture
def reporter(cli, tmp_path):
    def run_report(state, *options):
        result = cli("report", "--state", state, "--out", tmp_path / "r.html", "--json", *options)
        return json.loads(result.stdout), (tmp_path / "r.html").read_text()

    return run_report


def assert_page_renders(browser, path):
    """Assert that at both widths the page has no overflow, requests or scripts, and all media load.

    Returns the page text and the duration of every audio element.
    """
    for width_px in (1280, 360):
        open_page(browser, path, width_px)
        page_metrics = browser.execute_async_script(
            """const done = arguments[0], all = name => [...document.querySelectorAll(name)];
            all("details").forEach(element => element.open = true);
            all("img").forEach(element => element.loading = "eager");
            const decoded = all("img").map(image => image.decode());
            Promise.all([...decoded, ...all("audio").map(audio => audio.play())])
            .then(() => done({
                overflow: document.documentElement.scrollWidth - document.documentElement.clientWidth,
                requestCount: performance.getEntriesByType("resource").length,
                externalElementCount: all("script, [onerror], [src]:not([src^='data:'])").length,
                chartScale: Math.min(...all(".chart").map(chart => chart.clientWidth / chart.naturalWidth)),
                durations: all("audio").map(element => element.duration),
                text: document.body.innerText,
            }), error => done(String(error)));"""
        )
        assert isinstance(page_metrics, dict), page_metrics
        assert (
            page_metrics["overflow"],
            page_metrics["requestCount"],
            page_metrics["externalElementCount"],
        ) == (0, 0, 0)
        assert page_metrics["chartScale"] > 0.75  # The labels stay legible.
        assert browser.get_log("browser") == []
    return page_metrics["text"], page_metrics["durations"]


def test_history_report_renders_in_browser(reporter, state, browser, tmp_path):
    counts, _ = reporter(state)
    assert (counts["machines"], counts["events"], counts["clips"]) == (2, 19, 2)
    text, durations = assert_page_renders(browser, tmp_path / "r.html")
    assert durations == pytest.approx([10] * 4, abs=0.3)
    for expected in (
        MARKUP,
        NOTE,
        "calibration.wav at 0:20",
        "1.7-3.7 kHz (+",
        "machine off 3",
        "no sound arrives",
        "tone at 87 Hz",
        "by anna <b>",
        f"by ben <b>: {MARKUP}",
        "Run hours: 2.0. Starts: 119.",
        "+2.5 dB",
    ):
        assert expected in text
    assert "Coverage" in text
    assert "3 earlier events" in text
    assert "Not calibrated" in text


def test_score_report_renders_in_browser(cli, site, browser, tmp_path):
    markup_path = shutil.copy(site.fault, tmp_path / f"{MARKUP}.wav")
    files = [markup_path, *[site.normal] * 3, tmp_path / "<b>absent.wav"]
    cli("score", *files, "--state", site.state, "--report", tmp_path / "new/s.html", status=1)
    text, durations = assert_page_renders(browser, tmp_path / "new/s.html")
    assert len(durations) == 2
    for expected in (MARKUP, "<b>absent.wav: No such file", "1 with an alarm", "Nearest normal"):
        assert expected in text


def test_evaluation_report_renders_in_browser(cli, dataset_factory, browser, tmp_path):
    names = [*(f"train/{index}.wav" for index in range(8)), "test/normal_1.wav", "test/anomaly_2.wav"]
    dataset_factory(tmp_path / "root" / MARKUP, names)
    dataset_factory(tmp_path / "root/unlabeled", [*names[:8], "test/<i>.wav"])
    cli("evaluate", tmp_path / "root", "--out", tmp_path / "out", "--report", tmp_path / "e.html")
    text, _ = assert_page_renders(browser, tmp_path / "e.html")
    for expected in (MARKUP, "Official score: 100.00", "ROC curve", "Precision-recall", "Too few", "<i>.wav"):
        assert expected in text


def test_period_machine_and_clip_filters(reporter, state, tmp_path):
    counts, page = reporter(state, "--since", "30d", "--machine", MARKUP, "--clips", 0)
    assert (counts["machines"], counts["events"]) == (1, 2)
    assert "<audio" not in page
    assert (tmp_path / "r.html").stat().st_mode & 0o007 == 0
    assert "No history is stored" in reporter(state, "--until", "2001-01-01", "--machine", "fan")[1]


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_report_is_owned_by_sudo_user(reporter, site, tmp_path, monkeypatch):
    monkeypatch.setenv("SUDO_UID", "1234")
    reporter(site.state)
    assert (tmp_path / "r.html").stat().st_uid == 1234


def test_shared_fault_is_listed_without_its_peer_recording(reporter, site, tmp_path):
    store = BankStore(shutil.copytree(site.state, tmp_path / "state"), "machine")
    [recording] = store.read_current_version().recordings
    shared = [recording.model_copy(update={"kind": kind, "label": "worn"}) for kind in ("fault", "peer")]
    store.add_version((recording, *shared), "import", 1)
    assert reporter(tmp_path / "state")[1].count("worn") == 1


def test_corrupt_or_missing_audio_does_not_fail_the_report(reporter, state, tmp_path):
    state_copy = shutil.copytree(state, tmp_path / "state")
    next(state_copy.glob("evidence/*.flac")).write_text("damaged")
    next(state_copy.glob("banks/*/audio/*.flac")).unlink()
    page = reporter(state_copy, "--machine", MARKUP)[1]
    assert page.count("<audio") == 1
    assert "is damaged" in page
    assert "normal audio is not stored" in page


def test_invalid_arguments_are_reported(cli, state, tmp_path):
    options = "report", "--out", tmp_path / "r.html", "--state"
    assert "holds no history" in cli(*options, tmp_path / "wrong", status=1).stderr
    assert "fan." in cli(*options, state, "--machine", "pump", status=1).stderr
    assert "2025-03-31" in cli(*options, state, "--since", "01/02/2025", status=2).stderr
    assert not list(tmp_path.iterdir())


def test_rows_dated_1970_get_a_separate_chart(reporter, tmp_path):
    writer = HistoryWriter(tmp_path, StorageConfig())
    writer.record_payload(Health(machine="m", time=5, ok=True, status="ok", reason="listening"))
    for unix_s in (10, 11, NOW - DAY_S, NOW):
        writer.record_payload(Score(machine="m", time=unix_s, score=0.1))
    writer.close()
    assert reporter(tmp_path)[1].count("<picture>") == 2


def test_unscored_interval_is_not_healthy_or_interpolated():
    points = [
        TrendPoint(0, 600, 0.1, 0.2, 0),
        TrendPoint(600, 600, None, None, 1),
        TrendPoint(3000, 600, 0.3, 0.4, 0),
    ]
    health = [Health(machine="m", time=0, ok=True, status="ok", reason="")]
    trend = timeline.build_trend((0, 3600), points, [], health)
    assert (trend.health_spans, trend.off_spans) == ({"ok": [(0, 1200), (3000, 3600)]}, [(600, 1200)])
    np.testing.assert_array_equal(trend.mean[:4], [0.1, np.nan, np.nan, 0.3])


def test_comparison_preserves_level_difference():
    def decode_data_uri(uri):
        return io.BytesIO(base64.b64decode(uri.partition(",")[2]))

    normal = np.random.default_rng(0).normal(0, 0.001, (10 * RATE_HZ, 1)).astype("float32")
    tone = 0.003 * np.sin(2 * np.pi * 2000 * np.arange(len(normal)) / RATE_HZ)[:, None]
    comparison = build_comparison(2 * normal + tone, normal, "level", [(6000, 7000), (5000, 6000)])
    assert comparison.bands[0].label == "5.0-7.0 kHz (+6.0 dB)"
    brightness = imread(decode_data_uri(comparison.event.spectrogram_uri), "jpeg").mean(axis=(1, 2))
    assert 100 - 100 * brightness.argmax() / len(brightness) == pytest.approx(
        compute_axis_percent(2000), abs=1.5
    )
    event_rms, normal_rms = (
        soundfile.read(decode_data_uri(excerpt.audio_uri))[0].std()
        for excerpt in (comparison.event, comparison.normal)
    )
    assert event_rms / normal_rms == pytest.approx(np.sqrt(4 + 4.5), rel=0.1)
