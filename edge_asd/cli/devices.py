"""`edge-asd devices`."""

import json
from dataclasses import asdict

import click

from edge_asd.capture.process import list_devices
from edge_asd.cli.options import json_option
from edge_asd.cli.output import print_table

_NO_DEVICE_HINT = (
    "No sound card with an input is available. Connect one, and add this user to the group audio."
)
_BUSY_DEVICE_HINT = "A card that another program has open, such as the edge-asd service, is not listed."


@click.command("devices")
@json_option
def show_devices(as_json: bool) -> None:
    """List the available capture devices, by the names that the config key `device` accepts."""
    devices = list_devices()
    if as_json:
        click.echo(json.dumps([asdict(device) for device in devices]))
        return
    if devices:
        rows = [
            (f'"{device.name}"', str(device.channels), str(device.rate_hz), device.description)
            for device in devices
        ]
        print_table([("DEVICE", "CHANNELS", "RATE (Hz)", "DESCRIPTION"), *rows])
    else:
        click.echo(_NO_DEVICE_HINT, err=True)
    click.echo(_BUSY_DEVICE_HINT, err=True)
