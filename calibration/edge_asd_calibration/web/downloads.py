"""The headers and the OpenAPI description of file downloads."""

from typing import Any
from urllib.parse import quote

from fastapi import Response


def build_download_headers(file_name: str) -> dict[str, str]:
    return {"Content-Disposition": f"attachment; filename*=UTF-8''{quote(file_name, safe='')}"}


def describe_download(*media_types: str) -> dict[str, Any]:
    """Return the arguments of a route decorator."""
    return {"response_class": Response, "responses": {200: {"content": {name: {} for name in media_types}}}}
