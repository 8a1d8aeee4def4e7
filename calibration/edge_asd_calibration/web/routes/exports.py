"""Downloads: the history as CSV, and a backup of the banks."""

import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import IO, Literal

from fastapi import APIRouter, HTTPException, Response
from fastapi.responses import StreamingResponse

from edge_asd.control.client import run_command
from edge_asd.control.history_export import TABLES
from edge_asd_calibration.web.context import Context, Engineer, Viewer
from edge_asd_calibration.web.downloads import build_download_headers, describe_download
from edge_asd_calibration.web.routes.events import QueryFilter
from edge_asd_calibration.web.users import get_console_directory

_CHUNK_BYTES = 1 << 20
router = APIRouter(tags=["exports"])


@router.get("/export/{table}.csv", **describe_download("text/csv"))
def download_table(
    _: Viewer,
    table: Literal["scores", "indicators", "events", "health", "actions"],
    event_filter: QueryFilter,
    context: Context,
) -> Response:
    """Return the CSV of `edge-asd export`. The tables scores and indicators need `machine`.

    Only the table events accepts `level`, `status`, `mark` and `search`.
    """
    is_filtered = any((event_filter.level, event_filter.status, event_filter.mark, event_filter.text))
    if is_filtered and table != "events":
        raise HTTPException(422, f"level, status, mark and search apply to the table events, not to {table}.")
    machine, machine_ids = event_filter.machine, context.history.list_machines()
    if machine is not None:
        machine_ids = [machine if machine in machine_ids else context.get_machine(machine).id]
    elif table in ("scores", "indicators") and len(machine_ids) > 1:
        raise HTTPException(422, f"query.machine is missing. The table {table} is exported per machine.")
    with context.bulk_lock:
        rows = TABLES[table].read_rows(
            context.config, context.history, machine_ids, event_filter.start, event_filter.end
        )
        if is_filtered:
            event_ids = {event.id for event in context.history.search_events(event_filter, sys.maxsize, 0)[1]}
            rows = [row for row in rows if row["id"] in event_ids]
        content = TABLES[table].encode_rows(rows)
    headers = build_download_headers(f"{machine or context.config.box}-{table}.csv")
    return Response(content, headers=headers, media_type="text/csv")


@router.get("/backup", **describe_download("application/zip"))
def download_backup(_: Engineer, context: Context, machine: str | None = None) -> Response:
    """Return the archive of `edge-asd bank export`, by default of all machines. Role: engineer."""
    request = {"command": "export", "machine": None if machine is None else context.get_machine(machine).id}
    with ExitStack() as stack:
        # A file, so that a slow browser cannot stall the daemon, and a failure cannot truncate the download.
        archive = stack.enter_context(
            tempfile.TemporaryFile(dir=get_console_directory(context.config.state_dir))
        )
        run_command(context.config, request, write_output=archive.write)
        stack.pop_all()
    headers = build_download_headers(f"{machine or context.config.box}-{time.strftime('%Y-%m-%d')}.zip")
    headers |= {"Content-Length": str(archive.tell()), "Content-Encoding": "identity"}
    return StreamingResponse(_read_chunks(archive), headers=headers, media_type="application/zip")


def _read_chunks(file: IO[bytes]) -> Iterator[bytes]:
    with file:
        file.seek(0)
        while chunk := file.read(_CHUNK_BYTES):
            yield chunk
