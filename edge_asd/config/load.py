"""Loads the config file, and reports its errors by line and key."""

import reprlib
from collections.abc import Iterator, Sequence
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from edge_asd.config.schema import Config, validate_id
from edge_asd.errors import ConfigError

MAX_FILE_BYTES = 1 << 20
_NULL_TAG, _MERGE_TAG = "tag:yaml.org,2002:null", "tag:yaml.org,2002:merge"
_CURLY_QUOTES = tuple("\u2018\u2019\u201a\u201c\u201d\u201e")
_EXPECTED_MAPPING = "expected keys, written `key: value` with a space after the colon"
_EXPECTED_LIST = "expected a list; start each item on a new line with `- `"
_MESSAGES_BY_ERROR_TYPE = {
    "missing": "this key is required here",
    "model_type": _EXPECTED_MAPPING,
    "dict_type": _EXPECTED_MAPPING,
    "tuple_type": _EXPECTED_LIST,
    "list_type": _EXPECTED_LIST,
    "string_type": "expected a string; quote it if it contains `: ` or starts with [, { or #",
    "path_type": "expected a path",
    "string_pattern_mismatch": "expected a plain name: no mqtt:// or user in a host, no + or # in a topic",
    "int_parsing": "expected an integer, without a unit or separators",
    "float_parsing": "expected a number such as 1.5, without a unit or a comma",
    "bool_parsing": "expected true or false",
}


class _LintError(yaml.MarkedYAMLError):
    """Syntactically valid YAML that is certainly unintended."""


class _StringLoader(yaml.SafeLoader):
    """Loads scalars as strings for the schema to convert. In YAML 1.1, 007 is 7 and `no` is false."""

    yaml_implicit_resolvers = {  # noqa: RUF012
        first_character: [(tag, pattern) for tag, pattern in resolvers if tag in (_NULL_TAG, _MERGE_TAG)]
        for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        # Text copied from a web page or an email contains no-break spaces, which look like spaces.
        self.buffer = self.buffer.replace("\N{NO-BREAK SPACE}", " ")

    def compose_scalar_node(self, anchor: Any) -> yaml.ScalarNode:
        node = super().compose_scalar_node(anchor)
        if not node.style and node.value.startswith(_CURLY_QUOTES):
            raise _LintError(
                problem='curly quotes would become part of the value; use "', problem_mark=node.start_mark
            )
        return node

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node = super().compose_mapping_node(anchor)
        line_by_key: dict[str, int] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in line_by_key:
                problem = f"{key.value!r} is already set on line {line_by_key[key.value]}; remove one"
                raise _LintError(problem=problem, problem_mark=key.start_mark)
            line_by_key[key.value] = key.start_mark.line + 1
            if key.value in ("id", "box", "username") and value.tag == _NULL_TAG and value.value:
                value.tag = self.DEFAULT_SCALAR_TAG
        return node


def load_config(
    path: Path | str | None = None,
    *,
    state_dir: Path | str | None = None,
    machine: str | None = None,
    model: Path | str | None = None,
) -> Config:
    """Return the config in `path`, or the defaults, with the command-line overrides applied.

    machine: selects that machine. If the config lists no machines, it becomes the default machine's id.
    """
    config = _read_config(Path(path)) if path else Config()
    overrides: dict[str, Any] = {
        key: Path(value) for key, value in (("state_dir", state_dir), ("model", model)) if value
    }
    if machine is not None:
        machine_ids = [machine_config.id for machine_config in config.machines]
        if machine in machine_ids:
            overrides["machines"] = (config.machines[machine_ids.index(machine)],)
        elif "machines" in config.model_fields_set:
            raise ConfigError(f"{path} has no machine {machine!r}. It has: {', '.join(machine_ids)}.")
        else:
            try:
                overrides["machines"] = (config.machines[0].model_copy(update={"id": validate_id(machine)}),)
            except ValueError as error:
                raise ConfigError(f"--machine {machine!r}: {error}.") from None
    return config.model_copy(update=overrides)


def _read_config(path: Path) -> Config:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(content) > MAX_FILE_BYTES:
        raise ConfigError(f"{path} is over {MAX_FILE_BYTES >> 20} MB, the size limit of a config file.")
    return parse_config(content, path)


def parse_config(content: bytes, path: Path | None = None) -> Config:
    """Parse and validate YAML `content`, or raise ConfigError.

    path: the source file. Relative paths start at its directory, and errors begin with it and the line.
    """

    def format_location(line: int) -> str:
        return f"{path}, line {line}: " if path else ""

    try:
        loader = _StringLoader(content)
        root_node = loader.get_single_node()
        document = loader.construct_document(root_node) if root_node else None
    except yaml.MarkedYAMLError as error:
        line, problem = _describe_syntax_error(error)
        raise ConfigError(f"{format_location(line)}{problem}.") from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise ConfigError(f"{format_location(line)}this is not UTF-8 text. Save the file as UTF-8.") from None
    except (RecursionError, ValueError, KeyError):  # Excessive nesting, or a value invalid for its !!tag.
        raise ConfigError(f"{path or 'The config'} is not plain YAML: {_EXPECTED_MAPPING}.") from None
    context = {"directory": path.parent if path else Path()}
    try:
        return Config.model_validate({} if document is None else document, context=context)
    except ValidationError as error:
        messages = (
            f"{format_location(_find_line(root_node, details['loc']))}{_format_validation_error(details)}."
            for details in error.errors()
        )
        raise ConfigError("\n".join(messages).replace("?.", "?")) from None


def _describe_syntax_error(error: yaml.MarkedYAMLError) -> tuple[int, str]:
    """Return the line number and the message."""
    problem, mark = error.problem or "", error.problem_mark
    if "'\\t'" in problem:
        problem = "YAML does not allow a tab here; use spaces"
    elif "'`'" in problem:
        problem = "backticks are Markdown syntax, not YAML; remove them"
    elif "escape" in problem:
        problem = "a backslash in double quotes starts an escape sequence; use single quotes"
    elif "another document" in problem:
        problem = "`---` starts a second document; remove it"
    elif "':'" in problem or "end of stream" in problem:
        mark = error.context_mark or mark
        problem = f"{problem}; write `key: value`, and close every quote and bracket"
    elif not isinstance(error, _LintError):
        problem += "; check the indentation, and quote a value that contains `: ` or starts with a symbol"
    return (mark.line + 1 if mark else 1), problem


def _find_line(node: yaml.Node | None, location: Sequence[str | int]) -> int:
    """Return the line number of the deepest part of the key path `location` that is in the file."""
    line_index = node.start_mark.line if node else 0
    for part in location:
        if isinstance(node, yaml.SequenceNode) and isinstance(part, int):
            key_node = node = node.value[part]
        elif isinstance(node, yaml.MappingNode) and (
            pairs := [pair for pair in node.value if pair[0].value == part]
        ):
            key_node, node = pairs[-1]
        else:
            break
        line_index = key_node.start_mark.line
    return line_index + 1


def _format_validation_error(error: ErrorDetails) -> str:
    location, error_type, value = error["loc"], error["type"], error["input"]
    key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in location).lstrip(".")
    key = key.partition(":")[0] if key.isprintable() else ascii(key.partition(":")[0])
    if error_type == "extra_forbidden":
        return f"unknown key {key}. {_suggest_key([part for part in location if isinstance(part, str)])}"
    problem = _MESSAGES_BY_ERROR_TYPE.get(error_type)
    problem = problem or error["msg"].removeprefix("Value error, ").rstrip(".")
    problem = problem.replace("Input should be", "expected").replace("expected greater", "must be greater")
    problem = problem.replace("expected less", "must be less")
    if value is None:
        return f"{key} has no value; set one, or omit the key"
    if isinstance(value, str) and not key.startswith("mqtt"):  # A misplaced password must not be logged.
        return f"{key} is {reprlib.repr(value)}: {problem}"
    return f"{key}: {problem}" if key else problem


def iter_key_paths(section: type[BaseModel] = Config) -> Iterator[tuple[str, ...]]:
    """Yield the path of every key in `section`, such as ("mqtt", "host")."""
    for name, field in section.model_fields.items():
        yield (name,)
        for annotation in (field.annotation, *get_args(field.annotation)):
            if get_args(annotation) or not isinstance(annotation, type):
                continue
            if issubclass(annotation, BaseModel):
                yield from ((name, *subpath) for subpath in iter_key_paths(annotation))


def _suggest_key(unknown_path: list[str]) -> str:
    *parent, name = unknown_path
    valid_paths = list(iter_key_paths())
    siblings = [path[-1] for path in valid_paths if list(path[:-1]) == parent]
    if ":" in name:
        return "Put a space after the colon"
    if valid_parents := [path[:-1] for path in valid_paths if path[-1] == name]:
        shallowest_parent = min(valid_parents, key=len)
        section = ".".join(shallowest_parent)
        return f"It belongs {'under ' + section if section else 'at the top level'}; check its indentation"
    prefix_matches = [sibling for sibling in siblings if sibling.startswith(f"{name}_")]
    if matches := prefix_matches or get_close_matches(name.lower(), siblings, n=1):
        return f"Did you mean {' or '.join(matches)}?"
    return f"The keys here are {', '.join(siblings)}"
