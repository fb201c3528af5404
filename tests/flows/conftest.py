import pytest
from prefect.events.worker import EventsWorker
from prefect.logging.handlers import APILogWorker
from prefect.settings import PREFECT_API_URL, temporary_settings

from ormf.flows.server import local_server


@pytest.fixture(scope="session")
def _running_server(free_port):
    with local_server(free_port()) as url:
        yield url
        APILogWorker.drain_all()
        EventsWorker.drain_all()


@pytest.fixture
def server(_running_server):
    """The URL of one real Prefect server on loopback. Tests that use it belong to the xdist group "prefect"."""
    with temporary_settings({PREFECT_API_URL: _running_server}):
        yield _running_server
