import logging
import os
import subprocess
import sys

from edge_asd.daemon import logs
from edge_asd.messages import Health


def test_rate_limit_applies_per_machine(caplog, monkeypatch):
    def log_health_changes(machine, count):
        for index in range(count):
            logs.log_change(Health(machine=machine, time=0, ok=False, status="failure", reason=str(index)))

    monkeypatch.setattr(caplog.handler, "filters", [logs.RateLimitFilter()])
    caplog.set_level(logging.INFO)
    log_health_changes("pump", 1000)
    log_health_changes("fan", 1)
    assert len(caplog.messages) == logs.RATE_LIMIT_LINES + 1
    assert "suppressed" in caplog.messages[-2]
    monkeypatch.setattr(logs, "RATE_LIMIT_PERIOD_S", 0)
    log_health_changes("pump", 1)
    assert caplog.messages[-1] == "pump: health failure: 0"


def test_journald_lines_have_priority_prefix_and_no_timestamp(tmp_path):
    code = (
        "import logging, edge_asd.daemon.logs as logs; logs.configure_logging(True); logging.error('a\\nb')"
    )
    with (tmp_path / "journal").open("w") as journal:
        journal_stat = os.fstat(journal.fileno())
        env = os.environ | {"JOURNAL_STREAM": f"{journal_stat.st_dev}:{journal_stat.st_ino}"}
        subprocess.run([sys.executable, "-c", code], stderr=journal, env=env, check=True)
    assert (tmp_path / "journal").read_text() == "<3>a\n<3>b\n"
