import shutil
import subprocess
import sys

import numpy as np
import pytest
from planted import plant
from stores import load, save

from ormf.flows.cli import main
from ormf.flows.server import configured_server
from ormf.pipeline.catalog import JOBS, TOOLS


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save("in.zarr", plant(n=400, d=100).data)


def test_help_imports_nothing_slow():
    check = "from ormf.flows.cli import main; import sys; main([]); print('|', *sys.modules)"
    shown, modules = subprocess.check_output([sys.executable, "-P", "-c", check], text=True).rsplit("|", 1)
    assert "separate" in shown
    assert not {"numpy", "numba", "prefect", "dask", "zarr"} & set(modules.split())


@pytest.mark.parametrize("name", [*JOBS, *TOOLS, "demo", "schedule"])
def test_every_command_explains_itself(name, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([*name.split(), "--help"])
    assert f"usage: ormf {name}" in capsys.readouterr().out


def test_a_run_says_where_its_result_is(capsys, tmp_path):
    assert main(["factorize", "in.zarr", "out.zarr", "--dry-run", "--memory", "1GB"]) == 0
    assert "of the 1GB allowed" in capsys.readouterr().out
    assert (
        main(["factorize", "in.zarr", "out.zarr", "--rank", "4", "--exact", "0", "inf", "--sample-dim", "0"])
        == 0
    )
    assert f"open_result('{tmp_path / 'out.zarr'}')" in capsys.readouterr().out
    assert not load("out.zarr").outliers.any()
    assert main(["apply", "out.zarr", "in.zarr", "again.zarr"]) == 0
    np.testing.assert_array_equal(load("again.zarr").codes, load("out.zarr").codes)
    assert (main(["info", "out.zarr"]), main(["verify", "out.zarr"])) == (0, 0)
    assert "4 atoms" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("factorize absent.zarr out.zarr", "absent.zarr"),
        ("separate broken.mp4 out.zarr", "broken.mp4"),
        ("separate in.zarr out.zarr", "factorize"),
        ("factorize in.zarr broken.mp4", "not an ormf result"),
        ("factorize in.zarr broken.mp4/out.zarr", "Cannot write"),
        ("factorize in.zarr out.zarr --rank 0", "rank"),
        ("factorize in.zarr out.zarr --memory 1MB", "needs"),
        ("info in.zarr", "not an ormf result"),
        ("verify absent.zarr", "no result"),
        ("schedule absent.toml", "absent.toml"),
    ],
)
def test_bad_input_gets_one_line(command, cause, capsys, tmp_path):
    (tmp_path / "broken.mp4").write_text("not a film")
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert cause in line
    assert (tmp_path / "broken.mp4").read_text() == "not a film"
    assert not (tmp_path / "out.zarr").exists()


@pytest.mark.skipif(shutil.which("nvidia-smi") is not None, reason="there may be a GPU")
def test_asking_for_an_absent_gpu_is_a_clear_error(capsys):
    assert main(["factorize", "in.zarr", "out.zarr", "--device", "cuda"]) == 1
    assert "use device cpu" in capsys.readouterr().err


def test_a_server_is_found_in_the_environment(monkeypatch):
    assert configured_server() is None
    monkeypatch.setenv("PREFECT_API_URL", "http://127.0.0.1:1/api")
    assert configured_server() == "http://127.0.0.1:1/api"
