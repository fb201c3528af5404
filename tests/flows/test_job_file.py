from datetime import timedelta

import pytest

from ormf import OrmfError
from ormf.flows.job_file import read_job_file

PLAIN = (
    'job = "factorize"\ninput = "days"\noutput = "s3://bucket/out.zarr"\nevery = "15min"\nhalf_life = 100\n'
)


def read(tmp_path, text):
    (tmp_path / "nightly.toml").write_text(text, "utf-8")
    return read_job_file(tmp_path / "nightly.toml")


@pytest.mark.parametrize(
    "text",
    [
        PLAIN,
        "\ufeff" + PLAIN.replace("\n", "\r\n\r\n"),
        PLAIN.replace("half_life", "Half-Life").replace("15min", "15 Minutes"),
    ],
)
def test_a_job_file_as_people_type_it(tmp_path, text):
    job = read(tmp_path, text)
    assert (job.name, job.entry.name, job.schedule.interval) == (
        "nightly",
        "factorize",
        timedelta(minutes=15),
    )
    assert job.parameters == {
        "input": str(tmp_path / "days"),
        "output": "s3://bucket/out.zarr",
        "half_life": 100,
        "live": True,
    }


@pytest.mark.parametrize(("typed", "names"), [('"wind"', ["wind"]), ('["u", "v"]', ["u", "v"])])
def test_a_repeatable_option_takes_one_value_or_several(tmp_path, typed, names):
    parameters = read(tmp_path, f"{PLAIN}var = {typed}\nsample_dim = 1\n").parameters
    assert (parameters["var"], parameters["sample_dim"]) == (names, ["1"])


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("factorize", "factorise", "job must be one of"),
        ('input = "days"', "", "input is missing"),
        ('"15min"', "15", "not a length of time"),
        ('every = "15min"', 'cron = "at night"', "cron"),
        ('every = "15min"', "", "one of cron"),
        ("half_life = 100", "halflife = 100", "did you mean half_life"),
        ("half_life = 100", 'rank = "many"', "rank"),
        ("half_life = 100", "overwrite = true", "every run"),
        ("half_life = 100", 'timezone = "Mars"', "timezone"),
        ("s3://", "s3://key:secret@", "holds credentials"),
        ('"days"', "days", "line 2"),
    ],
)
def test_a_mistake_is_named(tmp_path, old, new, cause):
    with pytest.raises(OrmfError, match=cause) as refusal:
        read(tmp_path, PLAIN.replace(old, new))
    assert "secret" not in str(refusal.value)
