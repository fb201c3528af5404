import os
import socket
import tempfile

import hypothesis
import pytest

import ormf.flows  # noqa: F401 - turns Prefect's telemetry off before anything imports it

# Tests must never find the developer's own Prefect server, profile or database.
for name in ("PREFECT_API_URL", "PREFECT_API_KEY", "PREFECT_PROFILE", "PREFECT_PROFILES_PATH"):
    os.environ.pop(name, None)
_prefect_home = tempfile.TemporaryDirectory(prefix="ormf-prefect-")
os.environ["PREFECT_HOME"] = _prefect_home.name
# Nor may an S3 client look for credentials anywhere but in what a test gives it.
os.environ["AWS_EC2_METADATA_DISABLED"] = "true"

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture(scope="session")
def free_port():
    def find():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            return listener.getsockname()[1]

    return find


@pytest.fixture
def commit_often(monkeypatch):
    """A commit after every minibatch."""
    monkeypatch.setattr("ormf.pipeline.engine.loop.COMMIT_SECONDS", 0)


@pytest.fixture(autouse=True)
def no_waiting_for_the_disk(monkeypatch):
    """Tests commit thousands of times, and none of them cuts the power."""
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)
