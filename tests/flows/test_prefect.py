"""Flows and schedules against one real Prefect server on loopback."""

import gc
import os
import signal
import subprocess
import time

import httpx
import numpy as np
import psutil
import pytest
from markdown_it import MarkdownIt
from planted import plant, relative_error
from stores import ORMF, assert_same_arrays, grow, load, rebuilt, save

import ormf.flows
import ormf.pipeline
from ormf import OrmfError
from ormf.flows.publishing import ALERT_EVENT, summary_markdown
from ormf.pipeline import events
from ormf.pipeline.store import places
from ormf.pipeline.store.record import read_record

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


def test_a_flow_retries_io_errors_and_leaves_artifacts(server, tmp_path, commit_often, monkeypatch):
    source, failures, write = (
        save(tmp_path / "in.zarr", TRUTH.data),
        iter([False] * 20 + [True]),
        places.write_durably,
    )

    def flaky(path, data):
        if next(failures, False):
            raise OSError("the network blinked")
        write(path, data)

    monkeypatch.setattr(places, "write_durably", flaky)
    monkeypatch.setattr("ormf.flows.definitions.RETRY_DELAYS", [0])
    state = ormf.flows.factorize(source, tmp_path / "out.zarr", rank=4, return_state=True)
    assert state.result().figures["new_samples"] == 1500
    assert next(failures, None) is None
    ormf.pipeline.factorize(source, tmp_path / "plain.zarr", rank=4)
    assert_same_arrays(tmp_path / "out.zarr", tmp_path / "plain.zarr")
    artifacts = ask(server, "artifacts", **of_run(state))
    assert [each["data"] for each in artifacts if each["type"] == "progress"] == [100]
    assert any("New samples" in str(each["data"]) for each in artifacts)
    assert any((tmp_path / "out.report.html").as_uri() in str(each["data"]) for each in artifacts)
    assert (tmp_path / "out.report.html").exists()


def test_a_refusal_is_not_retried_and_the_server_sees_no_password(server, tmp_path):
    state = ormf.flows.factorize("in.zarr", "s3://dummy:secret@bucket/out.zarr", return_state=True)
    with pytest.raises(OrmfError, match="credentials"):
        state.result()
    assert "secret" not in str(ask(server, "flow_runs", **of_run(state)))


def test_an_unusual_run_emits_an_event(server, tmp_path):
    data = plant(n=900, d=120, outliers=0).data
    data[800] += 5
    source = save(tmp_path / "in.zarr", data[:600])
    ormf.flows.factorize(source, tmp_path / "out.zarr")
    grow(source, data[600:])
    ormf.flows.factorize(source, tmp_path / "out.zarr")
    (event,) = wait_for(lambda: ask(server, "events", filter={"event": {"name": [ALERT_EVENT]}})["events"])
    assert event["payload"]["unusual"][0][0] == 800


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
        return [run["new_samples"] for run in record.runs] if record else []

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
