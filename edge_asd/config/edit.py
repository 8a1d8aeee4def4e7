"""Edits a config file's text by insertion, so that its comments and layout stay as they are."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

import yaml

from edge_asd.config.load import parse_config
from edge_asd.config.schema import DEFAULT_MACHINE
from edge_asd.errors import ConfigError


def quote_value(value: Any) -> str:
    """Return `value` as flow-style YAML on one line, which is valid JSON too."""
    return json.dumps(value, ensure_ascii=False)


def append_machine(content: bytes, machine: Mapping[str, Any]) -> bytes:
    """Return the valid config `content` with `machine` as its last machine, or raise ConfigError.

    A config without a list of machines has the default machine, which stays as the first item.
    """
    old_config = parse_config(content)
    encoding = yaml.reader.Reader(content).encoding or "utf-8"
    text = _insert_machine(content.decode(encoding), machine)
    new_content = text.encode(encoding, "surrogatepass")
    new_config = parse_config(new_content)
    if (
        new_config.model_copy(update={"machines": new_config.machines[:-1]}).model_dump()
        != old_config.model_dump()
    ):
        raise ConfigError("Adding a machine would change other settings of this config. Edit it by hand.")
    return new_content


def _insert_machine(text: str, machine: Mapping[str, Any]) -> str:
    # The loader also reads a no-break space as a space.
    root: Any = yaml.compose(text.replace("\N{NO-BREAK SPACE}", " "), yaml.SafeLoader)
    pairs = root.value if isinstance(root, yaml.MappingNode) else []
    key_node, list_node = next((pair for pair in pairs if pair[0].value == "machines"), (None, None))
    if isinstance(list_node, yaml.SequenceNode) and list_node.flow_style:
        index = list_node.value[-1].end_mark.index
        return f"{text[:index]}, {quote_value(machine)}{text[index:]}"
    if isinstance(list_node, yaml.SequenceNode):
        column = len(re.findall(r"(?m)^([ \xa0]*)-\s", text[: list_node.value[0].start_mark.index])[-1])
        return _insert_lines(text, list_node.end_mark.index, column, _format_items([machine], column))
    machines = [{"id": DEFAULT_MACHINE}, machine]
    if list_node and (list_node.value or root.flow_style):  # An explicit null.
        return (
            f"{text[: list_node.start_mark.index]} {quote_value(machines)}{text[list_node.end_mark.index :]}"
        )
    if key_node:
        column = key_node.start_mark.column + 2
        line_end = text.find("\n", key_node.end_mark.index) + 1 or len(text)
        return _insert_lines(text, line_end, -1, _format_items(machines, column))
    if getattr(root, "flow_style", False):
        index = root.start_mark.index + 1
        return f'{text[:index]}"machines": {quote_value(machines)}{", " if pairs else ""}{text[index:]}'
    column, end_index = (pairs[0][0].start_mark.column, root.end_mark.index) if pairs else (0, len(text))
    return _insert_lines(
        text, end_index, -1, [f"{' ' * column}machines:", *_format_items(machines, column + 2)]
    )


def _format_items(machines: Sequence[Mapping[str, Any]], column: int) -> list[str]:
    return [
        f"{' ' * column}{'  ' if index else '- '}{key}: {quote_value(value)}"
        for machine in machines
        for index, (key, value) in enumerate(machine.items())
    ]


def _insert_lines(text: str, end_index: int, column: int, new_lines: Sequence[str]) -> str:
    """Insert before `end_index`, above any blank lines and comments indented by at most `column`."""
    lines = text[:end_index].splitlines(keepends=True)
    while lines and (not lines[-1].strip() or 0 <= _get_comment_column(lines[-1]) <= column):
        lines.pop()
    head, newline = "".join(lines), "\r\n" if "\r\n" in text else "\n"
    separator = newline if head and not head.endswith("\n") else ""
    return head + separator + newline.join(new_lines) + newline + text[len(head) :]


def _get_comment_column(line: str) -> int:
    """Return -1 if `line` is not a comment."""
    return len(match[1]) if (match := re.match(r"(\s*)#", line)) else -1
