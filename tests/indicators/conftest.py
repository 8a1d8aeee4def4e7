import pytest

from edge_asd.scoring.fitting.baseline import BaselineFitter
from edge_asd.scoring.references import Reference
from tests.fixtures import pump


@pytest.fixture(scope="session")
def fit_baseline():
    def fit(*recordings, noise=None):
        fitter = BaselineFitter()
        kinds = [("normal", audio) for audio in recordings] + ([] if noise is None else [("noise", noise)])
        for kind, audio in kinds:
            fitter.push_block(Reference(kind, list, kind), audio)
        return fitter.build_baseline()

    return fit


@pytest.fixture(scope="session")
def baseline(fit_baseline):
    return fit_baseline(pump.generate_running(180, seed=0))
