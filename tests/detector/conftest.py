import pytest

from edge_asd.audio import synthetic
from edge_asd.models.loader import load_model
from tests.fixtures.banks import fit_test_bank


@pytest.fixture(scope="package")
def model():
    return load_model()


@pytest.fixture(scope="package")
def machine():
    return synthetic.Machine(3)


@pytest.fixture(scope="package")
def bank(model, machine):
    """A bank fitted to 240 s of dual-channel audio."""
    return fit_test_bank(model, synthetic.simulate_two_microphones(machine.generate_audio(240)))
