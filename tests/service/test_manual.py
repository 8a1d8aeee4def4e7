import json
import re
from pathlib import Path

from edge_asd.messages import Health

ROOT = Path(__file__).parents[2]


def test_documented_health_example_is_complete_payload():
    example = json.loads(re.search(r"```json(.*?)```", (ROOT / "docs/health.md").read_text(), re.S)[1])
    assert Health(**example).model_dump(mode="json") == example
