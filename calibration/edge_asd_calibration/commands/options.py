"""Options of the commands that write a report or serve the web console."""

from pathlib import Path

import click

_DOCTYPE = b"<!doctype html>"


class ReportPath(click.Path):
    """An output path that is validated before the command runs.

    If the file name is omitted, as in `--report *.wav`, the first recording must not be overwritten.
    """

    def __init__(self) -> None:
        super().__init__(dir_okay=False, writable=True, readable=False, path_type=Path)

    def convert(self, value: object, param: click.Parameter | None, ctx: click.Context | None) -> Path:
        path = Path(str(super().convert(str(value), param, ctx)))
        if path.suffix.lower() not in (".html", ".htm") and path.is_file() and not _is_html_or_empty(path):
            self.fail(f"{path} exists and is not a report. Expected a file name ending in .html.", param, ctx)
        return path


def _is_html_or_empty(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_DOCTYPE)) in (b"", _DOCTYPE)


report_option = click.option(
    "--report", "report_path", type=ReportPath(), metavar="FILE", help="Also write an HTML report to FILE."
)
port_option = click.option(
    "--port",
    type=click.IntRange(1, 65535),
    metavar="N",
    help="The console's TCP port. Default: web.port, or 8780.",
)
