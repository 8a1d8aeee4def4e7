"""`edge-asd-export recipes`"""

import json

import click

from edge_asd.cli.options import json_option
from edge_asd_export.distillation.recipes import RECIPES


@click.command("recipes")
@json_option
def command(as_json: bool) -> None:
    """List the values of `distill --recipe`."""
    descriptions = {name: recipe.description for name, recipe in RECIPES.items()}
    if as_json:
        click.echo(json.dumps(descriptions))
    else:
        click.echo("\n".join(f"{name:20}{description}" for name, description in descriptions.items()))
