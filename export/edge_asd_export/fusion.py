"""Adds the embedded model to a student, so that a bank scores the views of both."""

import shutil
from pathlib import Path

from edge_asd.models.loader import EMBEDDED_MODEL_DIRECTORY
from edge_asd.models.manifest import Manifest, read_manifest


def add_embedded_model(directory: Path, student: Manifest) -> Manifest:
    """Copy the embedded graphs beside the student's in `directory`, and return the fused manifest."""
    embedded = read_manifest(EMBEDDED_MODEL_DIRECTORY)
    for member in embedded.members:
        shutil.copyfile(EMBEDDED_MODEL_DIRECTORY / member, directory / member)
    return Manifest.model_validate(
        student.model_dump()
        | embedded.model_dump(include={"channels", "distance", "method"})
        | {"shape": "fused", "members": embedded.members + student.members, "rescaling": "density"}
    )
