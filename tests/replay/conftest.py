import pytest

from jrl.replay import Buffer, HostBuffer


@pytest.fixture(params=[Buffer, HostBuffer])
def kind(request):
    return request.param
