"""Flows and schedules against one real Prefect server on loopback."""

import copy
import gc
import io
import json
import os
import queue
import re
import signal
import subprocess
import threading
import time
from base64 import b64decode
from http.server import BaseHTTPRequestHandler, HTTPServer
from itertools import count
from pathlib import Path

import cloudpickle
import httpx
import numpy as np
import pandas as pd
import psutil
import pytest
from markdown_it import MarkdownIt
from PIL import Image
from planted import plant, relative_error
from prefect.automations import Automation
from prefect.logging.handlers import APILogWorker
from stores import ORMF, assert_same_arrays, grow, load, rebuilt, save

import ormf.flows
import ormf.pipeline
from ormf import OrmfError
from ormf.flows import publishing, tasks
from ormf.flows.publishing import ALERT_EVENT, summary_markdown
from ormf.pipeline import api, events
from ormf.pipeline.catalog import JOBS
from ormf.pipeline.store import places
from ormf.pipeline.store.record import read_record
from ormf.pipeline.store.writer import Writer

pytestmark = pytest.mark.xdist_group("prefect")
TRUTH = plant(n=1500, d=120)


def ask(server, what, **body):
    return httpx.post(f"{server}/{what}/filter", json=body, trust_env=False).raise_for_status().json()


def of_run(state):
    return {"flow_runs": {"id": {"any_": [str(state.state_details.flow_run_id)]}}}


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.3)
    return found


def tasks_of(server, state, last):
    """Tasks are recorded a moment after they end. Waits for the one named `last`."""

    def recorded():
        runs = sorted(ask(server, "task_runs", **of_run(state)), key=lambda run: run["start_time"] or "")
        return all(run["end_time"] for run in runs) and last in [run["name"] for run in runs] and runs

    return wait_for(recorded)


def log_of(server, state):
    APILogWorker.drain_all()
    lines = ask(server, "logs", logs={"flow_run_id": {"any_": [str(state.state_details.flow_run_id)]}})
    return "\n".join(line["message"] for line in lines)


def example(containing):
    page = (Path(__file__).parents[2] / "docs/schedules.md").read_text("utf-8")
    (code,) = [each for each in re.findall(r"```py\n(.*?)```", page, re.DOTALL) if containing in each]
    return code


def fail_once(monkeypatch, owner, name, at_call):
    real, calls = getattr(owner, name), count(1)

    def flaky(*arguments, **keywords):
        if next(calls) == at_call:
            raise OSError("the network blinked")
        return real(*arguments, **keywords)

    monkeypatch.setattr(owner, name, flaky)


def write_day(folder, day, has_bad_cell=False):
    table = pd.DataFrame(plant(n=1000, d=12, outliers=0).data[500 * day : 500 * (day + 1)], dtype=object)
    if has_bad_cell:
        table.iloc[300, 5] = "Bad Input"
    folder.mkdir(exist_ok=True)
    table.add_prefix("pump ").to_csv(folder / f"day{day}.csv", index=False)
    os.utime(folder / f"day{day}.csv", (day, day))  # long finished


@pytest.fixture(autouse=True)
def retry_at_once(monkeypatch):
    for task in (tasks.plan, tasks.learn_and_encode):
        monkeypatch.setattr(task, "retry_delay_seconds", 0)


def test_opening_and_writing_are_retried_and_tasks_name_their_ranges(
    server, tmp_path, commit_often, monkeypatch
):
    source = save(tmp_path / "in.zarr", TRUTH.data)
    ormf.pipeline.factorize(source, tmp_path / "plain.zarr", rank=4)
    fail_once(monkeypatch, api, "open_run", at_call=1)
    fail_once(monkeypatch, Writer, "commit", at_call=2)
    state = ormf.flows.factorize(source, tmp_path / "out.zarr", rank=4, return_state=True)
    assert state.result().figures["new_samples"] == 1500
    assert_same_arrays(tmp_path / "out.zarr", tmp_path / "plain.zarr")
    plan, *ranges, _ = tasks_of(server, state, last="publish")
    assert (plan["name"], plan["run_count"]) == ("plan", 2)
    assert sum(run["run_count"] - 1 for run in ranges) == 1
    for verb in ("learn", "encode"):
        named = re.findall(
            rf"{verb} (\d+) to (\d+)", " ".join(run["name"].replace(",", "") for run in ranges)
        )
        starts, stops = zip(*named, strict=True)
        assert (*starts, "1500") == ("0", *stops)


def test_runs_leave_a_log_and_artifacts_with_a_history(server, tmp_path):
    source = save(tmp_path / "in.zarr", TRUTH.data[:900])
    first = ormf.flows.factorize(source, tmp_path / "Out (1).zarr", return_state=True)
    grow(source, TRUTH.data[900:])
    second = ormf.flows.factorize(source, tmp_path / "Out (1).zarr", return_state=True)
    earlier, artifacts = (
        {a["key"]: a for a in ask(server, "artifacts", **of_run(s))} for s in (first, second)
    )
    assert earlier.keys() == artifacts.keys()
    data = {key.split("-")[2]: each["data"] for key, each in artifacts.items()}
    assert data["progress"] == 100
    assert "| New samples | 600" in data["summary"]
    assert (tmp_path / "Out (1).report.html").as_uri() in data["report"]
    assert (tmp_path / "Out (1).report.html").exists()
    assert (
        Image.open(io.BytesIO(b64decode(data["scores"].removeprefix("data:image/png;base64,")))).width > 400
    )
    assert "New samples: 600" in log_of(server, second)
    assert publishing.artifact_key(tmp_path / "other" / "Out (1).zarr", "summary") not in artifacts


def test_a_refusal_is_one_line_and_is_not_retried(server, tmp_path):
    source = save(tmp_path / "in.zarr", TRUTH.data)
    state = ormf.flows.factorize(source, tmp_path / "out.zarr", memory="1MB", return_state=True)
    with pytest.raises(OrmfError, match="memory") as refusal:
        state.result()
    (plan,) = tasks_of(server, state, last="plan")
    assert (plan["state_type"], plan["run_count"]) == ("FAILED", 1)
    assert str(refusal.value) in state.message
    assert "memory" in log_of(server, state)
    assert "Traceback" not in log_of(server, state)


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda flow: flow,
        lambda flow: flow.with_options(name="mine").with_options(description="Mine."),
        lambda flow: cloudpickle.loads(cloudpickle.dumps(copy.copy(flow))),
    ],
    ids=["itself", "with_options", "copied and pickled"],
)
def test_the_server_sees_no_password(server, duplicate):
    state = duplicate(ormf.flows.factorize)("in.zarr", "s3://dummy:secret@bucket/out.zarr", return_state=True)
    with pytest.raises(OrmfError, match="credentials"):
        state.result()
    (run,) = ask(server, "flow_runs", **of_run(state))
    assert run["parameters"]["output"] == "s3://bucket/out.zarr"
    assert "secret" not in f"{run} {log_of(server, state)} {ask(server, 'artifacts', **of_run(state))}"


@pytest.mark.parametrize("job", JOBS)
def test_every_parameter_is_described(job):
    parameters = getattr(ormf.flows, JOBS[job].identifier).parameters.properties
    assert all(each["description"] for each in parameters.values())
    assert parameters["memory"]["description"].startswith("most memory to use")


def test_the_documented_flow_of_ones_own_runs(server, tmp_path):
    names = {}
    exec(example("tasks.plan"), names)
    outcome = names["nightly"](save(tmp_path / "in.zarr", TRUTH.data), str(tmp_path / "out.zarr"))
    assert outcome.figures["new_samples"] == 1500


def test_the_documented_automations_send_alerts_and_failures_on(server, tmp_path):
    received = queue.Queue()

    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            received.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    source, output = tmp_path / "days", tmp_path / "Zoë's & co.zarr"
    write_day(source, 0)
    with HTTPServer(("127.0.0.1", 0), Receiver) as receiver:
        threading.Thread(target=lambda: [receiver.handle_request() for _ in range(2)], daemon=True).start()
        exec(
            example("Automation").replace("https://example.com", f"http://127.0.0.1:{receiver.server_port}"),
            {},
        )
        quiet = ormf.flows.factorize(source, output, return_state=True)
        write_day(source, 1, has_bad_cell=True)
        unusual = ormf.flows.factorize(source, output, return_state=True)
        alerts = unusual.result().alerts
        assert "Bad Input" in " ".join(alerts)
        assert received.get(timeout=120)["text"].splitlines() == [
            f"ormf found something unusual in {output}:",
            *alerts,
        ]
        failed = ormf.flows.factorize(tmp_path / '"nowhere".csv', tmp_path / "other.zarr", return_state=True)
        assert '"nowhere".csv' in failed.message
        assert received.get(timeout=120)["text"].endswith(f" failed: {failed.message}")
    for name in ("ormf alerts", "ormf failures"):
        Automation.read(name=name).delete()
    assert [ask(server, "flow_runs", **of_run(each))[0]["tags"] for each in (quiet, unusual)] == [
        [],
        ["unusual"],
    ]
    assert f"Unusual: {alerts[0]}" in log_of(server, unusual)
    (event,) = wait_for(
        lambda: ask(
            server,
            "events",
            filter={"event": {"name": [ALERT_EVENT]}, "resource": {"id": [f"ormf.result.{output}"]}},
        )["events"]
    )
    assert (event["payload"]["alerts"], event["payload"]["new_samples"]) == (list(alerts), 500)
    assert f"prefect.flow-run.{unusual.state_details.flow_run_id}" in [
        each["prefect.resource.id"] for each in event["related"]
    ]


def test_an_alert_that_an_outage_swallowed_is_raised_by_the_next_run(server, tmp_path, monkeypatch):
    def out(*_):
        raise httpx.ConnectError("out")

    source, output = tmp_path / "days", tmp_path / "out.zarr"
    write_day(source, 0)
    ormf.pipeline.factorize(source, output)
    write_day(source, 1, has_bad_cell=True)
    monkeypatch.setattr(publishing, "announce", out)
    alerts = ormf.flows.factorize(source, output).alerts
    assert alerts
    assert ormf.pipeline.factorize(source, output).alerts == alerts


def test_memory_is_level_over_200_tasks(server, tmp_path, commit_often):
    sizes = []

    class Watch(events.Listener):
        def progress(self, progress):
            if len(sizes) in (40, 200):
                gc.collect()
            sizes.append(psutil.Process().memory_info().rss)

    source = save(tmp_path / "in.zarr", plant(n=3300, d=4000, outliers=0.01).data, rows=32)
    with events.listening(Watch()):
        state = ormf.flows.factorize(source, tmp_path / "out.zarr", rank=4, half_life=128, return_state=True)
    wait_for(lambda: len(ask(server, "task_runs", **of_run(state))) == 200)  # as many as one answer holds
    assert len(sizes) > 200
    assert (
        sizes[200] - sizes[40] < 40e6
    )  # the minibatches of these tasks add up to 82 MB, and as much in outliers


def test_a_schedule_takes_each_sample_once(server, tmp_path):
    source, output = save(tmp_path / "in.zarr", TRUTH.data[:900]), tmp_path / "out.zarr"
    (tmp_path / "job.toml").write_text(
        'job = "factorize"\ninput = "in.zarr"\noutput = "out.zarr"\nevery = "10s"\n'
    )

    def finished_runs():
        record = read_record(places.place_of(output))
        return [run.new_samples for run in record.runs] if record else []

    with (tmp_path / "log").open("w") as log:
        environment = os.environ | {"PREFECT_API_URL": server}
        serving = subprocess.Popen(
            [*ORMF, "schedule", tmp_path / "job.toml"], env=environment, stdout=log, stderr=log
        )
        try:
            wait_for(finished_runs)
            grow(source, TRUTH.data[900:])
            wait_for(lambda: len(finished_runs()) == 2)
            (deployment,) = ask(server, "deployments")
        finally:
            serving.send_signal(signal.SIGINT)
            serving.wait(60)
    assert deployment["global_concurrency_limit"]["limit"] == 1
    assert deployment["concurrency_options"]["collision_strategy"] == "CANCEL_NEW"
    result = load(output)
    assert finished_runs() == [900, 600]
    assert (np.diff(result.learned_samples) > 0).all()
    assert relative_error(rebuilt(result), TRUTH.clean) < 0.005


def test_labels_stay_text_in_an_artifact():
    label = "<img src=x> [a](b) | **c**\n# d"
    page = (
        MarkdownIt()
        .enable("table")
        .render(summary_markdown("factorize", events.Outcome("out", {"Most unusual": label})))
    )
    assert "<td>&lt;img src=x&gt; [a](b) | **c** # d</td>" in page
