import pytest
from hypothesis import given
from hypothesis import strategies as st

from edge_asd.config.schema import RunningTag
from edge_asd.monitor.tag import TagTracker, parse_running_tag
from edge_asd.monitor.timestamp import Timestamp


@pytest.mark.parametrize(
    ("payload", "field", "expected"),
    [
        (b"true", None, True),
        (b"\xef\xbb\xbfTRUE\r\n", None, True),
        (b'"Off"', None, False),
        (b"RUN\0\0\0", None, True),
        (b"0.0", None, False),
        (b"1480", None, True),
        (b'{"value": false}', "value", False),
        (b'{"d": {"run": 1}}', "d.run", True),
        (b'{"d.run": "stopped"}', "d.run", False),
        (b'{"value": null}', "value", None),
        (b'{"value": true}', None, None),
        (b'{"other": true}', "value", None),
        (b"nan", None, None),
        (b"", None, None),
        (b"[" * 60_000, "value", None),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_common_plc_payload_formats_are_parsed(payload, field, expected):
    assert parse_running_tag(payload, field) is expected


@given(st.binary() | st.text().map(str.encode), st.none() | st.text(max_size=3))
def test_arbitrary_payload_raises_no_exception(payload, field):
    assert parse_running_tag(payload, field) in (True, False, None)


def test_retained_value_resent_on_reconnect_still_expires():
    tag = TagTracker(RunningTag(topic="plc/run", expires_s=100))
    assert "has not been received" in tag.get_problem(Timestamp(0, 0))
    tag.update_value(b"0", True, Timestamp(0, 0))
    tag.update_value(b"0", True, Timestamp(0, 90))
    assert tag.get_value(Timestamp(1e9, 100)) is False
    assert tag.get_value(Timestamp(0, 101)) is None
    assert "plc/run has expired" in tag.get_problem(Timestamp(0, 101))
