import pytest

import flownb


@pytest.fixture
def flow(request):
    return flownb.Flow(request.node.name, store=None)


@pytest.fixture(scope="session")
def client():
    from distributed import Client

    place = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with Client(n_workers=2, threads_per_worker=2, set_as_default=False, **place) as client:
        yield client


@pytest.fixture
def lane(request):
    if request.param == "dask":
        with request.getfixturevalue("client").as_current():
            yield "dask"
    else:
        yield request.param
