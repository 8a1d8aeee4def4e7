"""Table output for the command lines. Imports no numeric library."""

from collections.abc import Sequence

import click
from rich.console import Console
from rich.table import Table
from rich.text import Text

Cell = str | Text

_UNLIMITED_WIDTH = 1_000_000


def print_table(rows: Sequence[Sequence[Cell]]) -> None:
    """Print `rows` as aligned columns. The first row is the header.

    Cells are never parsed as markup, wrapped or truncated. Styles of `Text` cells appear only on a terminal.
    """
    if not rows:
        return
    table = Table.grid(padding=(0, 2))
    for row in rows:
        table.add_row(*(Text(cell) if isinstance(cell, str) else cell for cell in row))
    # With TERM=dumb, rich ignores `width` unless `height` is set too.
    console = Console(width=_UNLIMITED_WIDTH, height=len(rows), color_system="standard")
    with console.capture() as capture:
        console.print(table)
    # click.echo strips the escape codes if stdout is not a terminal.
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))
