"""`edge-asd tags`."""

import json
from typing import BinaryIO

import click

from edge_asd.cli.options import config_options, json_option
from edge_asd.config.schema import Config
from edge_asd.publish.tags import build_tag_list
from edge_asd.utils.csv_output import encode_csv


@click.command("tags")
@config_options(state=False, model=False)
@click.option(
    "--out",
    "output_file",
    type=click.File("wb"),
    default="-",
    metavar="FILE",
    help="Default: standard output.",
)
@json_option
def write_tags(config: Config, output_file: BinaryIO, as_json: bool) -> None:
    """Write the tag list as CSV: every topic, field and Sparkplug metric of this config."""
    rows = build_tag_list(config)
    output_file.write(
        f"{json.dumps(rows)}\n".encode() if as_json else encode_csv(list(rows[0]), rows, {"machine"})
    )
