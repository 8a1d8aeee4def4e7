"""`edge-asd schemas`."""

import json
from pathlib import Path
from typing import Any

import click

from edge_asd.control.requests import REMOTE_COMMANDS
from edge_asd.messages import PAYLOAD_TYPES
from edge_asd.publish.commands import CommandEnvelope

_DIALECT = {"$schema": "https://json-schema.org/draft/2020-12/schema"}


@click.command("schemas")
@click.argument("kind", required=False)
@click.option(
    "--out",
    "output_directory",
    type=click.Path(path_type=Path, file_okay=False),
    help="Write one file per schema to this directory.",
)
def write_schemas(kind: str | None, output_directory: Path | None) -> None:
    """Print the JSON Schemas of the MQTT payloads, or the schema of one KIND, such as alarm."""
    schemas = _build_schemas()
    if kind:
        click.Choice(list(schemas)).convert(kind, None, None)
        schemas = {kind: schemas[kind]}
    if not output_directory:
        click.echo(json.dumps(schemas[kind] if kind else schemas, indent=2))
        return
    output_directory.mkdir(parents=True, exist_ok=True)
    for name, schema in schemas.items():
        path = output_directory / f"{name}.json"
        path.write_text(json.dumps(schema, indent=2) + "\n")
        click.echo(path)


def _build_schemas() -> dict[str, dict[str, Any]]:
    schemas = {
        kind: payload_type.model_json_schema(mode="serialization")
        for kind, payload_type in PAYLOAD_TYPES.items()
    }
    envelope_properties = CommandEnvelope.model_json_schema()["properties"]
    command_schemas = []
    for name, request_type in REMOTE_COMMANDS.items():
        schema = request_type.model_json_schema()
        schema["properties"] |= envelope_properties | {"command": {"const": name}}
        command_schemas.append(schema | {"required": ["command", *schema.get("required", ())]})
    schemas["command"] = {"title": "Command", "oneOf": command_schemas}
    return {kind: _DIALECT | schema for kind, schema in schemas.items()}
