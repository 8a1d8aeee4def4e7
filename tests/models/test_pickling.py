"""A model is pickled by reference to its directory."""

import json
import pickle
import shutil

import pytest

from edge_asd.config.schema import ScoringConfig
from edge_asd.errors import EdgeAsdError
from edge_asd.models.loader import EMBEDDED_MODEL_DIRECTORY, load_model


def test_unpickled_model_keeps_scoring_overrides_and_is_cached():
    model = load_model(scoring=ScoringConfig(method="beam", max_entries=40))
    data = pickle.dumps(model)
    assert len(data) < 2000
    assert pickle.loads(data).fingerprint == model.fingerprint != load_model().fingerprint
    assert pickle.loads(data) is pickle.loads(data)


def test_unpickling_rejects_modified_model_directory(tmp_path):
    directory = shutil.copytree(EMBEDDED_MODEL_DIRECTORY, tmp_path / "model")
    data = pickle.dumps(load_model(directory))
    manifest_path = directory / "manifest.json"
    manifest_path.write_text(json.dumps(json.loads(manifest_path.read_text()) | {"method": "beam"}))
    with pytest.raises(EdgeAsdError, match="changed while in use"):
        pickle.loads(data)


def test_model_with_external_sessions_cannot_be_pickled():
    model = load_model()
    with pytest.raises(TypeError, match="external sessions"):
        pickle.dumps(model.with_sessions([]))
    assert (model.backend, len(model.sessions)) == ("cpu", 2)
