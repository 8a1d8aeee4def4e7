"""Renders a Jinja template to an HTML file."""

import os
import time
from importlib.metadata import version
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from edge_asd.utils.files import chown_to_sudo_user
from edge_asd.utils.formatting import describe_change, format_clock, format_duration
from edge_asd_calibration.report.charts import STATUS_COLORS
from edge_asd_calibration.report.media import FREQUENCY_TICKS


def _format_local_time(unix_s: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_s))


def write_page(path: Path, template_name: str, **context: Any) -> None:
    environment = Environment(
        loader=PackageLoader(__package__),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(local_time=_format_local_time, clock=format_clock, duration=format_duration)
    environment.globals.update(
        describe_change=describe_change,
        version=version("edge-asd"),
        now=time.time(),
        timezone=time.strftime("%Z"),
        status_colors=STATUS_COLORS,
        frequency_ticks=FREQUENCY_TICKS,
    )
    html = environment.get_template(template_name).render(context)
    path.parent.mkdir(parents=True, exist_ok=True)
    is_new_file = not os.path.lexists(path)
    # The embedded audio can contain speech, so the file is not world-readable.
    with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o640)) as file:
        file.write(html.encode(errors="replace"))
        if is_new_file:
            chown_to_sudo_user(file)
