"""The console's reads against the daemon's writes."""

import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor

from edge_asd.config.schema import StorageConfig
from edge_asd.store.history_writer import HistoryWriter
from edge_asd_calibration.web.history import YieldingHistory

# It holds the read lock indefinitely, unless it starts after a value has been saved.
ENDLESS_QUERY = """WITH RECURSIVE numbers(number) AS (SELECT signal_start() FROM (SELECT count(*) FROM saved)
    UNION ALL SELECT number FROM numbers WHERE NOT EXISTS (SELECT 1 FROM saved))
    SELECT count(*) FROM numbers"""


def test_running_query_gives_way_to_a_write_and_then_completes(tmp_path):
    started, connections = threading.Event(), list[sqlite3.Connection]()

    class SignallingHistory(YieldingHistory):
        def _open_database(self):
            connections.append(db := super()._open_database())
            db.create_function("signal_start", 0, started.set)
            return db

    with HistoryWriter(tmp_path, StorageConfig()) as writer, ThreadPoolExecutor(1) as executor:
        writer._busy_timeout_s = 30
        future = executor.submit(SignallingHistory(tmp_path)._read_rows, ENDLESS_QUERY)
        assert started.wait(30)
        writer.save_value("key", 1)
        try:
            writer.commit()
        except Exception:
            connections[-1].interrupt()
            raise
        assert future.result(30) == [(1,)] and len(connections) > 1
