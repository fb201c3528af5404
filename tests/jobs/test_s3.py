import json
import pickle
import time
import uuid

import botocore.exceptions
import fsspec
import pytest
import s3fs
from moto.server import ThreadedMotoServer
from planted import plant
from stores import KillAfter, Killed, assert_same_arrays, grow, save

from ormf import OrmfError
from ormf.pipeline import events, factorize, open_result, verify
from ormf.pipeline.store.places import place_of

DATA = plant(n=1400, d=120).data
SECRET = "dummy-secret-key"


@pytest.fixture(scope="module")
def endpoint(free_port):
    port = free_port()
    server = ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    yield f"http://127.0.0.1:{port}"
    server.stop()


@pytest.fixture
def bucket(endpoint, monkeypatch):
    monkeypatch.setitem(
        fsspec.config.conf, "s3", {"endpoint_url": endpoint, "key": "dummy", "secret": SECRET}
    )
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    s3fs.S3FileSystem.clear_instance_cache()
    name = f"s3://{uuid.uuid4().hex}"
    fsspec.filesystem("s3").mkdir(name)
    return name


def test_resume_and_append_match_a_local_run(bucket, tmp_path, commit_often, monkeypatch):
    # Several minibatches to kill between, each of one chunk, so that the run from memory takes the same ones.
    monkeypatch.setattr("ormf.learner.sizes.MINIBATCH_ENTRIES", 256 * DATA.shape[1])
    source, output = save(f"{bucket}/in.zarr", DATA[:1024]), f"{bucket}/out.zarr"
    for stretches in (1, 2):
        with pytest.raises(Killed), events.listening(KillAfter(stretches)):
            factorize(source, output)
    factorize(source, output)
    grow(source, DATA[1024:])
    assert factorize(source, output).figures["new_samples"] == 376
    for stop in (1024, 1400):
        factorize(DATA[:stop], tmp_path / "local.zarr")
    assert_same_arrays(output, tmp_path / "local.zarr")
    assert open_result(output).low_rank[-1].values.shape == (120,)
    assert "match" in verify(output).facts["Samples"]
    stored = fsspec.filesystem("s3", use_listings_cache=False)
    assert not any(SECRET.encode() in stored.cat_file(key) for key in stored.find(bucket))
    assert not stored.exists(f"{output}.lock")


def test_a_second_writer_is_refused(bucket):
    with place_of(f"{bucket}/out.zarr").lock(), pytest.raises(OrmfError, match="Another run is writing"):
        factorize(DATA, f"{bucket}/out.zarr")


def test_a_lease_runs_out_and_its_old_holder_cannot_commit(bucket, monkeypatch):
    output = f"{bucket}/out.zarr"
    stalled = place_of(output)
    with stalled.lock():
        fsspec.filesystem("s3").pipe_file(
            f"{output}.lock", json.dumps({"machine": "other", "process": 1}).encode()
        )
        with pytest.raises(OrmfError, match="Another run"):
            factorize(DATA[:200], output)
        monkeypatch.setattr("ormf.pipeline.store.s3.LEASE_SECONDS", 2)
        time.sleep(3)
        factorize(DATA[:200], output)
        with pytest.raises(OrmfError, match="Another run"):
            stalled.replace_record(b"{}")
        monkeypatch.setattr(stalled, "check_lock", lambda: None)
        with pytest.raises(OrmfError, match="Another run"):
            stalled.replace_record(b"{}")
    assert open_result(output).sizes["sample"] == 200


def test_credentials_in_a_url_are_refused_and_not_repeated():
    with pytest.raises(OrmfError, match="environment") as refusal:
        factorize(DATA, f"s3://dummy:{SECRET}@bucket/out.zarr")
    assert SECRET not in str(refusal.value)


def test_overwriting_reads_no_pattern_in_the_name(bucket):
    for name in ("run1.zarr", "run[1].zarr"):
        factorize(DATA[:100], f"{bucket}/{name}", rank=2)
    factorize(DATA[:150], f"{bucket}/run[1].zarr", rank=3, overwrite=True)
    verify(f"{bucket}/run1.zarr", DATA[:100])
    verify(f"{bucket}/run[1].zarr", DATA[:150])
    assert not [
        key for key in fsspec.filesystem("s3", use_listings_cache=False).find(bucket) if "draft" in key
    ]


def intercept(monkeypatch, before):
    """`before(method, arguments)` sees each request to S3, and may change it or raise."""
    call = s3fs.S3FileSystem._call_s3

    async def intercepted(self, method, *others, **arguments):
        before(method, arguments)
        return await call(self, method, *others, **arguments)

    monkeypatch.setattr(s3fs.S3FileSystem, "_call_s3", intercepted)
    monkeypatch.setattr(s3fs.S3FileSystem, "call_s3", fsspec.asyn.sync_wrapper(intercepted))


@pytest.mark.parametrize("fault", ["connection", "conflict"])
def test_a_write_that_fails_in_passing_is_tried_again(bucket, monkeypatch, fault):
    failed = set()

    def fail_once(method, arguments):
        if method == "put_object" and arguments["Key"] not in failed:
            failed.add(arguments["Key"])
            if fault == "connection":
                raise botocore.exceptions.EndpointConnectionError(endpoint_url="http://127.0.0.1")
            answer = {
                "Error": {"Code": "ConditionalRequestConflict"},
                "ResponseMetadata": {"HTTPStatusCode": 409},
            }
            raise s3fs.errors.translate_boto_error(botocore.exceptions.ClientError(answer, "PutObject"))

    monkeypatch.setattr("ormf.pipeline.store.s3.RETRY_SECONDS", (0,), raising=False)
    intercept(monkeypatch, fail_once)
    factorize(DATA[:100], f"{bucket}/out.zarr", rank=2)
    assert len(failed) > 10
    verify(f"{bucket}/out.zarr", DATA[:100])


def test_a_service_that_ignores_conditions_is_refused(bucket, monkeypatch):
    intercept(
        monkeypatch,
        lambda method, arguments: [arguments.pop(key, None) for key in ("IfMatch", "IfNoneMatch")],
    )
    with pytest.raises(OrmfError, match="ignores conditional PUT"):
        factorize(DATA[:100], f"{bucket}/out.zarr")
    assert not fsspec.filesystem("s3", use_listings_cache=False).find(bucket)


def test_a_workers_copy_of_the_lease_stays_good_while_the_run_holds_it(bucket, monkeypatch):
    place = place_of(f"{bucket}/out.zarr")
    with place.lock():
        on_worker = pickle.loads(pickle.dumps(place))
        monkeypatch.setattr("ormf.pipeline.store.s3.LEASE_SECONDS", 0)  # each check is then a renewal
        for each in (place, on_worker, place):
            each.check_lock()
    with pytest.raises(OrmfError, match="Another run"):
        on_worker.check_lock()


def test_an_empty_folder_as_the_console_makes_it_is_a_place_to_write(bucket):
    name = bucket.removeprefix("s3://")
    fsspec.filesystem("s3").call_s3("put_object", Bucket=name, Key="out.zarr/", Body=b"")
    assert factorize(DATA[:64], f"{bucket}/out.zarr").figures["new_samples"] == 64
    assert open_result(f"{bucket}/out.zarr").sizes["sample"] == 64
    fsspec.filesystem("s3").pipe_file(f"{bucket}/mine.zarr", b"a file")
    with pytest.raises(OrmfError, match="not an ormf result"):
        factorize(DATA[:64], f"{bucket}/mine.zarr")
