"""The console's pages in Chromium, against the real daemon and a virtual card."""

import signal
import time
from types import SimpleNamespace
from urllib.parse import parse_qs, quote, urlsplit

import pytest
from selenium.webdriver import ActionChains, Keys
from selenium.webdriver.common.by import By

from tests.fixtures import pump
from tests.fixtures.broker import wait_until
from tests.fixtures.browser import set_viewport_width, start_browser
from tests.fixtures.console import PASSWORD, ConsoleClient, add_users, start_console
from tests.fixtures.daemon import DaemonProcess
from tests.fixtures.history import DAY_S, fill_history
from tests.fixtures.sound_cards import VirtualSoundCards

DESKTOP_WIDTH_PX, PHONE_WIDTH_PX = 1280, 360
MARKUP = '<em>"Feed"</em> &amp; co'
FAN_ID = "fan <em>50%?"
FAN_PATH = f"/machines/{quote(FAN_ID)}"
FAN_EVENT_PATH = f"/events/{quote(f'0-{FAN_ID}')}"
MAX_TAB_COUNT = 80


class ConsolePage:
    """Operates the console with the keyboard alone."""

    def __init__(self, browser, url):
        self.browser, self.url, self.role = browser, url, None

    def open_path(self, path, role="engineer", width_px=DESKTOP_WIDTH_PX):
        set_viewport_width(self.browser, width_px)
        if role != self.role:
            self.browser.execute_cdp_cmd("Network.clearBrowserCookies", {})
        self.browser.get(self.url + path)
        if role != self.role:
            self.tab_to("Name")
            self.press_keys(role, Keys.TAB, PASSWORD, Keys.ENTER)
            wait_until(lambda: self.browser.current_url == self.url + path)
            self.role = role

    def press_keys(self, *keys):
        ActionChains(self.browser).send_keys(*keys).perform()

    def tab_to(self, label):
        script = """const element = document.activeElement;
            return element === document.body || element.matches("main, dialog") ? ""
                : element.ariaLabel ?? (element.labels?.[0] ?? element).textContent"""
        for _ in range(MAX_TAB_COUNT):
            if self.browser.execute_script(script).startswith(label):
                return
            self.press_keys(Keys.TAB)
        pytest.fail(f"{MAX_TAB_COUNT} presses of Tab did not reach {label!r}")

    def activate_control(self, label):
        self.wait_for_text("body", label)
        self.tab_to(label)
        self.press_keys(Keys.ENTER)

    def submit_dialog(self, button_label, submit_label, fields):
        self.activate_control(button_label)
        for label, text in fields.items():
            self.tab_to(label)
            self.press_keys(text)
        self.activate_control(submit_label)
        wait_until(lambda: not self.list_texts("dialog[open]") or self.list_texts("[open] .error") != [""])
        assert not self.list_texts("dialog[open]")

    def list_texts(self, selector):
        script = "return [...document.querySelectorAll(arguments[0])].map(e => e.innerText ?? e.textContent)"
        return self.browser.execute_script(script, selector)

    def wait_for_text(self, selector, expected):
        wait_until(lambda: any(expected in text for text in self.list_texts(selector)))

    def get_query_number(self, name):
        return int(parse_qs(urlsplit(self.browser.current_url).query)[name][0])

    def assert_rendered_correctly(self):
        assert not self.list_texts("em"), "a user's markup was parsed"
        overflow_script = "const e = document.documentElement; return e.scrollWidth - e.clientWidth"
        assert self.browser.execute_script(overflow_script) == 0
        assert self.browser.get_log("browser") == []


@pytest.fixture(scope="module")
def browser():
    driver = start_browser() or pytest.skip("chromium and chromedriver are not installed")
    with driver:
        yield driver


@pytest.fixture(scope="module")
def plant(browser, tmp_path_factory):
    """The calibrated "pump" on a card, and FAN_ID, which has 20 days of history and no card."""
    directory = tmp_path_factory.mktemp("plant")
    machines = [
        {"id": "pump", "device": "vmic", "far_channel": 1, "display_name": MARKUP, "location": MARKUP},
        {"id": FAN_ID, "device": "missing"},
    ]
    with (
        VirtualSoundCards(directory) as cards,
        DaemonProcess(directory, cards.env, machines=machines) as daemon,
    ):
        daemon.copy_bank(pump.calibrate_bank(tmp_path_factory.mktemp("bank")), "pump")
        fill_history(daemon.state_dir, FAN_ID, time.time(), 20, event_count=55, note=MARKUP)
        add_users(daemon.state_dir)
        card, normal_audio = cards.add_card("vmic"), pump.generate_running()
        card.play_audio(normal_audio, speed=2, loop=True)
        daemon.start()
        with start_console(daemon.config_path) as url:
            client, page = ConsoleClient(url, "viewer"), ConsolePage(browser, url)
            yield SimpleNamespace(daemon=daemon, card=card, audio=normal_audio, client=client, page=page)


@pytest.fixture
def page(plant):
    plant.page.browser.get_log("browser")
    return plant.page


@pytest.mark.parametrize(
    ("path", "expected_texts"),
    [
        ("/", {".card.normal": MARKUP, ".card.failure:first-child": "Sensor failure", "#events": FAN_ID}),
        ("/machines/pump", {"h1": MARKUP, "#spectrum-chart .range": "", "#score-chart": "Alarm"}),
        ("/machines/pump/commissioning", {"#microphones": "Far · channel 1", "#versions": "Active"}),
        (f"{FAN_PATH}/commissioning", {"h1": FAN_ID, "#bank-summary": "Not calibrated"}),
        ("/events", {"#summary": "of 55 events", "option": MARKUP}),
        (FAN_EVENT_PATH, {"#details": MARKUP, "#comparison": "no stored clip"}),
    ],
)
def test_page_fits_both_widths_and_shows_markup_as_text(page, path, expected_texts):
    page.open_path(path)
    for selector, expected in expected_texts.items():
        page.wait_for_text(selector, expected)
    for width_px in DESKTOP_WIDTH_PX, PHONE_WIDTH_PX:
        set_viewport_width(page.browser, width_px)
        page.assert_rendered_correctly()


def test_trend_zooms_by_keyboard_and_by_dragging(page):
    page.open_path(FAN_PATH)
    page.activate_control("30 d")
    wait_until(lambda: len(page.list_texts("#score-chart a")) == 55)
    assert len(page.list_texts("#score-chart .span.off")) >= 20
    page.tab_to("Score trend")
    page.press_keys("+", Keys.ARROW_LEFT)
    assert page.get_query_number("span") == 15 * DAY_S
    assert page.get_query_number("until") == pytest.approx(time.time() - 7.5 * DAY_S, abs=600)
    chart = page.browser.find_element(By.ID, "score-chart")
    ActionChains(page.browser).drag_and_drop_by_offset(chart, chart.size["width"] // 5, 0).perform()
    assert page.get_query_number("span") == pytest.approx(3 * DAY_S, rel=0.1)
    page.assert_rendered_correctly()


def test_event_filters_and_paging_survive_a_reload(page):
    page.open_path("/events")
    page.activate_control("Older")
    page.wait_for_text("#summary", "55 of 55")
    assert len(page.list_texts("tbody tr")) == 5
    page.tab_to("Search")
    page.press_keys("<em>", Keys.TAB, Keys.TAB, "Warning")
    page.wait_for_text("#summary", "27 events")
    page.browser.refresh()
    wait_until(lambda: page.list_texts("tbody .badge") == ["Warning"] * 27)


def test_calibration_outlives_its_page_and_can_be_reverted(plant, page):
    version = plant.client.get_json("/api/machines/pump/bank")["versions"][-1]["version"]
    page.open_path("/machines/pump/commissioning")
    page.submit_dialog("Calibrate…", "Start recording", {"Minutes": "1", "Name of": "slow"})
    page.browser.refresh()
    page.wait_for_text("#job", "Calibration running")
    # The louder audio is a second operating point, which becomes a segment of its own.
    plant.card.play_audio(pump.generate_running(seed=5, gain=2.5), speed=15, loop=True)
    page.wait_for_text("#job", "Calibration succeeded")
    plant.card.play_audio(plant.audio, speed=2, loop=True)
    page.wait_for_text("#modes", "slow")
    page.activate_control("Listen")
    page.wait_for_text("dialog[open] figure", "Segment")
    page.press_keys(Keys.ESCAPE)
    calibrated_rows = page.list_texts("#segments tbody tr")
    page.activate_control("Drop")
    page.wait_for_text("#bank-summary", f"Bank version {version + 2}")
    assert "Dropped" in page.list_texts("#segments .badge")
    assert page.list_texts("#segments tbody tr") != calibrated_rows
    page.submit_dialog("Restore…", "Restore", {})
    page.wait_for_text("#bank-summary", f"Bank version {version + 3}")
    assert page.list_texts("#segments tbody tr") == calibrated_rows
    page.assert_rendered_correctly()


def test_alarm_is_reviewed_on_a_phone(plant, page):
    page.open_path("/", "operator", PHONE_WIDTH_PX)
    plant.card.play_audio(pump.generate_faulty(), speed=10, loop=True)
    page.wait_for_text(".card.alarm:first-child", MARKUP)
    plant.card.wait_for_playback(15)
    plant.card.play_audio(plant.audio, speed=5, loop=True)
    page.wait_for_text(".card.unacknowledged", MARKUP)
    page.activate_control("Review")
    durations_script = "return [...document.querySelectorAll('audio')].map(audio => audio.duration > 5)"
    wait_until(lambda: page.browser.execute_script(durations_script) == [True, True])
    plant.card.play_audio(plant.audio, speed=2, loop=True)
    event_path = "/api" + urlsplit(page.browser.current_url).path

    page.activate_control("Acknowledge")
    page.wait_for_text("#actions", "Acknowledge")
    page.submit_dialog("Mark…", "Mark", {"Name of": "worn", "Note": MARKUP})
    page.wait_for_text("#details", MARKUP)
    page.activate_control("Undo mark")
    page.wait_for_text("#actions", "Unmark")
    page.submit_dialog("Resolve…", "Resolve", {"Root cause": MARKUP, "Action": "Replaced"})
    page.submit_dialog("Shelve…", "Shelve", {"Duration": "4"})
    page.wait_for_text("#event-header", "Unshelve")
    page.activate_control("Unshelve")
    page.wait_for_text("#event-header", "Shelve…")

    event = plant.client.get_json(event_path)["event"]
    assert (event["acknowledged_by"], event["mark"], event["note"]) == ("operator (web)", None, MARKUP)
    assert (event["root_cause"], event["action"]) == (MARKUP, "replaced")
    page.assert_rendered_correctly()


def test_viewer_has_no_commands_or_audio_and_can_sign_out(page):
    page.open_path(FAN_EVENT_PATH, "viewer")
    page.wait_for_text("#comparison", "need the operator role")
    assert not page.list_texts("[data-command], audio")
    page.activate_control("Sign out")
    page.role = None
    page.wait_for_text("button", "Sign in")


def test_stale_data_never_looks_normal(plant, page):
    def set_offline(offline):
        page.browser.set_network_conditions(offline=offline, latency=0, throughput=-1)

    def assert_stale():
        page.wait_for_text("#banners", "No live data")
        assert page.list_texts(".card .badge") == ["No data"] * 2
        assert not any(character.isdigit() for character in "".join(page.list_texts(".score")))

    page.open_path("/")
    page.wait_for_text(".card:not(.no_data)", MARKUP)
    page.tab_to(MARKUP)
    set_offline(True)
    try:
        assert_stale()
    finally:
        set_offline(False)
    page.wait_for_text(".card:not(.no_data)", MARKUP)
    assert page.browser.switch_to.active_element.text == MARKUP
    plant.daemon.process.send_signal(signal.SIGSTOP)
    try:
        assert_stale()
    finally:
        plant.daemon.process.send_signal(signal.SIGCONT)


def test_engineer_raises_a_test_alarm(page):
    page.open_path("/machines/pump/commissioning")
    page.wait_for_text("#machine-header", "Shelve…")
    page.submit_dialog("Test alarm…", "Raise alarm", {})
    page.wait_for_text("#machine-header .alarm", "Alarm")
    page.wait_for_text("#machine-header", "Test alarm")


def test_unknown_machine_gets_an_error_page(page):
    page.open_path(f"/machines/{quote('<em>none')}")
    page.wait_for_text("main", "<em>none")
    assert page.list_texts("h1") == ["Error 404"]
