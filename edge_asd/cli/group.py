"""A click group that imports a subcommand's module only when that subcommand is invoked."""

import importlib
from collections.abc import Mapping
from functools import cached_property
from importlib.metadata import entry_points
from typing import Any, NamedTuple

import click
from click.shell_completion import CompletionItem

from edge_asd.errors import EdgeAsdError


class CommandEntry(NamedTuple):
    """A row of a command table. `target` is "package.module:attribute", and `summary` is shown by --help."""

    target: str
    summary: str


class LazyGroup(click.Group):
    """Serves --help and completion from a static table, and prints expected errors without a traceback.

    Each entry point in `plugin_group` names a module whose `COMMANDS` table extends `commands`.
    """

    def __init__(
        self, *args: Any, commands: Mapping[str, CommandEntry], plugin_group: str | None = None, **kwargs: Any
    ) -> None:
        super().__init__(*args, context_settings={"help_option_names": ["-h", "--help"]}, **kwargs)
        self._builtin_entries, self._plugin_group = commands, plugin_group

    @cached_property
    def _entries(self) -> dict[str, CommandEntry]:
        entries = dict(self._builtin_entries)
        if self._plugin_group:
            for entry_point in entry_points(group=self._plugin_group):
                entries.update(entry_point.load().COMMANDS)
        return dict(sorted(entries.items()))

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._entries)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._entries:
            return None
        module_name, _, attribute = self._entries[cmd_name].target.partition(":")
        return getattr(importlib.import_module(module_name), attribute)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, entry.summary) for name, entry in self._entries.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        completions = [
            CompletionItem(name, help=entry.summary)
            for name, entry in self._entries.items()
            if name.startswith(incomplete)
        ]
        # Group.shell_complete would import every matching command. Its base class completes the options.
        return completions + click.Command.shell_complete(self, ctx, incomplete)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click exits silently when the reader closes the pipe.
        except (EdgeAsdError, OSError) as error:
            click.echo(f"Error: {error}", err=True)
            raise SystemExit(getattr(error, "exit_code", 1)) from error
