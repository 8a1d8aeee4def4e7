"""CSV that a spreadsheet opens without interpreting the users' text."""

import csv
import io
import re
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any

# In many locales a spreadsheet also splits cells at a semicolon or a tab. It then ignores quotes
# within a cell, so a line break starts a row.
_EMBEDDED_FORMULA = re.compile(r"(?<=[;\t\r\n])(?=[\s\"]*[=+\-@])")


def _escape_text(text: str) -> str:
    """Without the apostrophe prefix, a spreadsheet parses =1+1 as a formula and 007 as a number."""
    return ("" if text[0].isalpha() else "'") + _EMBEDDED_FORMULA.sub("'", text)


def encode_csv(
    columns: Sequence[str], rows: Iterable[Mapping[str, Any]], text_columns: Collection[str]
) -> bytes:
    """text_columns: those that can contain user input. None is an empty cell."""
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(columns)
    for row in rows:
        writer.writerow(
            _escape_text(value) if isinstance(value, str) and value and name in text_columns else value
            for name, value in zip(columns, map(row.get, columns), strict=True)
        )
    text = buffer.getvalue()
    # Excel decodes a file as UTF-8 only if it has a byte order mark.
    return text.encode("ascii" if text.isascii() else "utf-8-sig", errors="replace")
