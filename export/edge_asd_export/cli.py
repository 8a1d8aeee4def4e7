"""The `edge-asd-export` command group and its command table."""

from typing import Any

import click

from edge_asd.cli.group import CommandEntry, LazyGroup

EXPORT_EXTRA_MODULES = {"onnx", "pyroomacoustics", "safetensors", "sklearn", "torch", "transformers"}

COMMANDS = {
    "compare": CommandEntry(
        "edge_asd_export.commands.compare:command", "Rank models by accuracy and cost on your recordings."
    ),
    "cvae": CommandEntry("edge_asd_export.commands.cvae:command", "Train a CVAE, or adapt it to a fault."),
    "distill": CommandEntry(
        "edge_asd_export.commands.distill:command", "Train, export and validate a model on normal recordings."
    ),
    "export": CommandEntry(
        "edge_asd_export.commands.export:command", "Export and validate a model without training it."
    ),
    "recipes": CommandEntry(
        "edge_asd_export.commands.recipes:command", "List the values of `distill --recipe`."
    ),
    "train-embedded": CommandEntry(
        "edge_asd_export.commands.train_embedded:command", "Train or fine-tune the embedded model."
    ),
}


class ExportGroup(LazyGroup):
    """Reports a missing `export` extra. The wheel also installs this command on devices, which lack it."""

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except ModuleNotFoundError as error:
            if error.name not in EXPORT_EXTRA_MODULES:
                raise
            raise click.ClickException(
                f"{error.name} is not installed. On the workstation, run: pip install 'edge-asd[export]'"
            ) from error


@click.group(cls=ExportGroup, commands=COMMANDS)
@click.version_option(package_name="edge-asd")
def main() -> None:
    """Train and export anomaly detection models for the edge-asd daemon from a plant's recordings."""
