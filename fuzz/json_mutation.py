"""Structure-aware mutation of an input that starts with a JSON object."""

import json
import random
from collections.abc import Iterator
from typing import Any

_BOUNDARY_VALUES = (
    *(None, True, False, [], {}, [[]], [{}], {"": None}),
    *(0, 1, 2, -1, 0.5, 1e-320, 1e30, 1e308, 2**63, 10**400, float("nan"), float("inf")),
    *("", " ", "0", "..", "/", "\0", "\x1b[2J", "\ud800", "泵", "x" * 300),
    *("normal", "noise", "fault", "peer", "machine"),
)


def _iter_slots(container: Any) -> Iterator[tuple[Any, Any]]:
    """Yield (container, key or index) for every nested value."""
    for key in list(container) if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from _iter_slots(container[key])


def mutate_json(data: bytes, rng: random.Random) -> bytes | None:
    """Replace, delete, duplicate or rename one value. Return None if `data` has no leading JSON object."""
    text = data.decode("latin-1")
    try:
        document, end = json.JSONDecoder().raw_decode(text)
        slots = list(_iter_slots(document)) if isinstance(document, dict) else []
    except (ValueError, RecursionError):
        return None
    if not slots:
        return None
    (container, key), value = rng.choice(slots), rng.choice(_BOUNDARY_VALUES)
    match rng.randrange(6):
        case 0:
            del container[key]
        case 1 if isinstance(container, list):
            container.append(container[key])
        case 1:
            container[str(value)] = container.pop(key)
        case _:
            container[key] = value
    return json.dumps(document).encode() + data[end:]
