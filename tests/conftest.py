import os
import signal
from pathlib import Path

import pytest
from hypothesis import settings

# A shell starts background jobs with SIGINT ignored, and the commands under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def data_directory():
    """The directory of real recordings."""
    directory = os.environ.get("EDGE_ASD_DATA")
    if not directory or not Path(directory).is_dir():
        pytest.skip("EDGE_ASD_DATA does not name a directory of recordings")
    return Path(directory).resolve()
