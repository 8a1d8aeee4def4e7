import pytest

from tests.fixtures.broker import Broker


@pytest.fixture
def broker(tmp_path, request):
    with getattr(request, "param", Broker)(tmp_path) as running_broker:
        yield running_broker
