"""Prefect's server goes away, and the work goes on."""

import asyncio
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import suppress
from urllib.parse import urlsplit
from uuid import uuid4

import httpx
import pytest
from planted import plant
from prefect import flow
from prefect.context import get_run_context
from prefect.settings import PREFECT_API_URL, PREFECT_SERVER_EPHEMERAL_ENABLED, temporary_settings
from sensors import HOURS, Plant
from stores import ORMF, load, save

from ormf.flows import definitions, publishing, schedule
from ormf.flows.job_file import read_job_file
from ormf.flows.outages import OUTAGES
from ormf.pipeline import factorize
from ormf.pipeline.events import Outcome

pytestmark = pytest.mark.xdist_group("prefect")

PAUSING_COMMAND = """
import sys
from ormf.flows.cli import main, stopping
from ormf.pipeline import events

stopping.SECONDS_TO_FLUSH = 1

class Pause(events.Listener):
    def progress(self, progress):
        if progress.phase == "starting":
            print("under way", flush=True)
            sys.stdin.read()

with events.listening(Pause()):
    sys.exit(main())
"""


class Line:
    """A way to the server on loopback that can be cut. It turns away requests that have any of the `refused` words."""

    def __init__(self, server, *refused):
        self.refused = refused
        self.sockets = [socket.create_server(("127.0.0.1", 0))]
        self.url = f"http://127.0.0.1:{self.sockets[0].getsockname()[1]}/api"
        threading.Thread(target=self.accept, args=[urlsplit(server).port], daemon=True).start()

    def accept(self, port):
        with suppress(OSError):
            while True:
                ends = [self.sockets[0].accept()[0], socket.create_connection(("127.0.0.1", port))]
                self.sockets += ends
                for pair in (ends, ends[::-1]):
                    threading.Thread(target=self.carry, args=pair, daemon=True).start()

    def carry(self, source, target):
        with suppress(OSError):
            while data := source.recv(65536):
                if any(each in data.lower() for each in self.refused):
                    source.sendall(
                        b"HTTP/1.1 403 Forbidden\r\nContent-Length: 0\r\nConnection: close\r\n\r\n"
                    )
                    break
                target.sendall(data)
            target.shutdown(socket.SHUT_WR)

    def cut(self):
        for each in self.sockets:
            with each, suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("in.zarr", plant(n=600, d=100).data)


def test_a_job_runs_when_the_server_is_out_from_the_start(server):
    line = Line(server)
    line.cut()
    command = [*ORMF, "factorize", "in.zarr", "out.zarr"]
    said = subprocess.check_output(command, env=os.environ | {"PREFECT_API_URL": line.url}, text=True)
    assert "The Prefect server did not answer" in said
    assert len(load("out.zarr").codes) == 600


def test_a_job_runs_when_the_temporary_server_does_not_start(monkeypatch):
    def start(_):
        raise RuntimeError("Timed out while attempting to connect to ephemeral Prefect API server.")

    monkeypatch.setattr("prefect.server.api.server.SubprocessASGIServer.start", start)
    with temporary_settings({PREFECT_SERVER_EPHEMERAL_ENABLED: True}):
        outcome = definitions.run_with_or_without_server("factorize", "in.zarr", "out.zarr", dry_run=True)
    assert "The Prefect server did not answer" in outcome.notes[-1]


def test_a_job_goes_on_when_the_server_goes_out(server, tmp_path):
    line, pipe = Line(server), subprocess.PIPE
    command = [sys.executable, "-P", "-c", PAUSING_COMMAND, "factorize", "in.zarr", "out.zarr"]
    environment = os.environ | {"PREFECT_API_URL": line.url, "PREFECT_CLIENT_MAX_RETRIES": "0"}
    run = subprocess.Popen(command, env=environment, stdin=pipe, stdout=pipe, stderr=pipe, text=True)
    assert "under way\n" in iter(run.stdout.readline, "")
    line.cut()
    said, errors = run.communicate(timeout=120)
    assert (run.returncode, "Traceback" in errors) == (0, False), errors
    assert "The Prefect server did not answer" in said
    assert ["New", "samples", "600"] in [each.split() for each in said.splitlines()]
    assert (tmp_path / "out.report.html").exists()


def test_behind_a_proxy_without_websockets_an_incident_is_published_once_it_is_taken(server, tmp_path):
    plant, output, table = Plant(10), str(tmp_path / "plant.zarr"), str(tmp_path / "plant.csv")
    plant.day(0)[HOURS, 7] += 12 * plant.noise[7]
    plant.until(0).to_pandas().to_csv(table)
    factorize(table, output)
    plant.until(1).to_pandas().to_csv(table)
    os.utime(table, (0, 0))  # long finished

    line = Line(server, b"post /api/events ")
    with temporary_settings({PREFECT_API_URL: line.url}), pytest.raises(OUTAGES):
        publishing.announce("factorize", Outcome(output, {}, alerts=("refused",)))
    line.cut()
    line = Line(server, b"upgrade: websocket")
    environment = os.environ | {"PREFECT_API_URL": line.url}
    said = subprocess.check_output([*ORMF, "factorize", table, output], env=environment, text=True)
    line.cut()
    assert "s007 was" in said and "did not answer" not in said
    assert not factorize(table, output).alerts
    query, deadline = {"filter": {"resource": {"id": [f"ormf.result.{output}"]}}}, time.monotonic() + 120
    while (
        len(events := httpx.post(f"{server}/events/filter", json=query, trust_env=False).json()["events"]) < 3
    ):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    events = {each["event"]: each["payload"] for each in events}
    assert events.keys() == {"ormf.run.unusual", "ormf.incident.opened", "ormf.incident.ended"}
    assert (
        events["ormf.incident.ended"]["features"] == ["s007"]
        and events["ormf.incident.opened"]["severity"] > 1
    )


@pytest.mark.parametrize(
    ("is_leased", "timeout", "tries"), [(True, None, 2), (True, 100, 1), (False, None, 1)]
)
def test_only_the_loss_of_a_lease_is_ignored(server, is_leased, timeout, tries):
    calls = []

    def step():
        calls.append(1)
        if len(calls) == 1:
            raise asyncio.CancelledError

    @flow(timeout_seconds=timeout)
    def scheduled():
        details = get_run_context().flow_run.state.state_details
        details.deployment_concurrency_lease_id = uuid4() if is_leased else None
        with suppress(asyncio.CancelledError):
            definitions._through_an_outage(step)

    scheduled()
    assert len(calls) == tries


def test_a_schedule_is_served_again_after_an_outage(tmp_path, monkeypatch):
    (tmp_path / "job.toml").write_text('job="factorize"\ninput="in.zarr"\noutput="out.zarr"\nevery="1h"')
    answers, served = iter([False, False, True]), []

    def serve(*_, **__):
        served.append(1)
        if len(served) == 1:
            raise RuntimeError("Service exceeded error threshold.")

    monkeypatch.setattr("prefect.serve", serve)
    monkeypatch.setattr(schedule, "server_answers", answers.__next__)
    monkeypatch.setattr(schedule, "_POLL_SECONDS", 0)
    schedule._serve_until_stopped(read_job_file("job.toml"), "", print)
    assert (len(served), next(answers, None)) == (2, None)
