"""Coverage-guided fuzzing of the parsers, with atheris (`pip install -e '.[fuzz]'`). CI does not run it.

    python -m fuzz.run TARGET CORPUS_DIRECTORY [LIBFUZZER_OPTION...]

A run takes ten minutes. It stops at an exception, at an input that takes more than 20 s, or above 1 GB of
memory, and saves that input as CORPUS_DIRECTORY-crash-*, -timeout-* or -oom-*. To reproduce it, pass that
file in place of the directory. Each target module has `create_target(directory)`, which returns the function
under test and its seed inputs.
"""

import argparse
import importlib
import random
import sys
import tempfile
from pathlib import Path

import atheris

from fuzz.json_mutation import mutate_json

TARGETS = ("bank_import", "control_socket", "mqtt_command", "sparkplug")
DEFAULT_OPTIONS = ("-max_total_time=600", "-timeout=20", "-rss_limit_mb=1024", "-print_final_stats=1")


def mutate_input(data: bytes, max_size: int, seed: int) -> bytes:
    """The JSON parser is not instrumented, so byte mutations alone would rarely reach the validation."""
    rng = random.Random(seed)
    mutated = mutate_json(data, rng) if rng.random() < 0.5 else None
    return mutated[:max_size] if mutated else atheris.Mutate(data, max_size)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("target", choices=TARGETS)
    parser.add_argument("corpus_path", type=Path)
    arguments, options = parser.parse_known_args()
    with atheris.instrument_imports(include=["edge_asd"], enable_loader_override=False):
        module = importlib.import_module(f"fuzz.{arguments.target}")
    # A RAM disk, because a bank change calls fsync.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as directory:
        test_input, seeds = module.create_target(Path(directory))
        if not arguments.corpus_path.is_file():
            arguments.corpus_path.mkdir(parents=True, exist_ok=True)
            for index, seed in enumerate(seeds):
                (arguments.corpus_path / f"seed-{index}").write_bytes(seed)
        options = [*DEFAULT_OPTIONS, f"-artifact_prefix={arguments.corpus_path}-", *options]
        atheris.Setup(
            [sys.argv[0], *options, str(arguments.corpus_path)], test_input, custom_mutator=mutate_input
        )
        atheris.Fuzz()


if __name__ == "__main__":
    main()
