import csv
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import xarray as xr
from sklearn.metrics import roc_auc_score

from ormf.errors import OrmfError
from ormf.pipeline import events, factorize, verify
from ormf.pipeline.networks import learn, reconstruct, score
from ormf.pipeline.store.atomic import replacing

SMALL = {"motif_size": 9, "rank": 9}
ODD_LABELS = ["=SUM(A1)", "-3", "007", "Lee, Ann", 'say "hi"', "NA", "Zoë\r=1"]


def write(path, rows):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("source", "target"), *rows])
    return path


def read(path):
    with Path(path).open(newline="", encoding="utf-8") as file:
        return list(csv.reader(file))


@pytest.fixture(autouse=True)
def _in_a_folder_with_short_learning(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("ormf.pipeline.jobs.networks.jobs._MINIBATCHES", 6)


@pytest.fixture
def edges():
    """Six groups of 25 nodes, with few edges between groups."""
    labels, group = [*ODD_LABELS, *(f"p{number}" for number in range(143))], np.arange(150) // 25
    chance = np.where(group[:, None] == group, 0.3, 0.004)
    linked = np.argwhere(np.triu(np.random.default_rng(0).random(chance.shape) < chance, 1))
    return [(labels[a], labels[b]) for a, b in linked]


@pytest.fixture
def model(edges):
    learn(write("graph.csv", edges), "model.zarr", **SMALL)
    return "model.zarr"


@pytest.mark.parametrize("sampler", ["pivot", "glauber"])
def test_a_graph_is_rebuilt_under_its_own_labels(edges, sampler):
    learn(write("graph.csv", edges), "model.zarr", sampler=sampler, **SMALL)
    outcome = reconstruct("model.zarr", "graph.csv", "out.csv")
    header, *rows = read("out.csv")
    kept = {frozenset(row[:2]) for row in rows}
    true = {frozenset("'" + label if label[0] == "=" else label for label in edge) for edge in edges}
    assert header == ["source", "target", "weight"]
    assert len(kept) == len(rows)
    assert len(kept & true) / len(kept | true) == pytest.approx(outcome.figures["jaccard"])
    assert outcome.figures["jaccard"] > 0.95
    reconstruct("model.zarr", "graph.csv", "out.csv", threshold=0.8)
    assert read("out.csv")[1:] == [row for row in rows if float(row[2]) >= 0.8]
    assert (
        score("model.zarr", "graph.csv", write("back.csv", [row[:2] for row in rows]), "s.csv").figures[
            "unknown"
        ]
        == 0
    )


def test_the_model_is_an_ordinary_store(model):
    result = xr.open_zarr(model)
    assert result.attrs["kind"] == "network"
    assert result["dictionary"].sizes == {"atom": 9, "node_a": 9, "node_b": 9}
    assert result["dictionary"].min() >= 0
    rebuilt = np.tensordot(result["codes"].values, result["dictionary"].values, 1)
    assert np.diagonal(rebuilt, 1, axis1=1, axis2=2).mean() > 0.7
    verify(model)
    assert learn("graph.csv", model, **SMALL).figures["new_samples"] == 0


def test_a_stopped_run_resumes_to_the_same_model_whatever_the_order_of_the_rows(model, edges):
    class Stopper(events.Listener):
        def progress(self, progress):
            if progress.done:
                events.stop_requested.set()

    write("reversed.csv", [edge[::-1] for edge in edges[::-1]])
    try:
        with events.listening(Stopper()), pytest.raises(events.Stopped):
            learn("reversed.csv", "resumed.zarr", **SMALL)
    finally:
        events.stop_requested.clear()
    learn("reversed.csv", "resumed.zarr", **SMALL)
    np.testing.assert_array_equal(*(xr.open_zarr(each)["dictionary"] for each in (model, "resumed.zarr")))


def test_a_changed_graph_or_setting_is_not_mixed_into_a_model(model, edges):
    with pytest.raises(OrmfError, match="sampler"):
        learn("graph.csv", model, sampler="glauber", **SMALL)
    with pytest.raises(OrmfError, match="has changed"):
        learn(write("graph.csv", edges[1:]), model, **SMALL)
    assert learn("graph.csv", model, overwrite=True, **SMALL).figures["edges"] == len(edges) - 1


@pytest.mark.parametrize("task", ["missing", "false"])
def test_scores_keep_the_order_and_tell_true_edges_from_false(edges, task):
    rng, labels = np.random.default_rng(1), sorted({label for edge in edges for label in edge} - {"=SUM(A1)"})
    true = [edge for edge in edges[::3] if "=SUM(A1)" not in edge]
    false = [tuple(rng.choice(labels, 2, replace=False).tolist()) for _ in true]
    false = [pair for pair in false if pair not in edges and pair[::-1] not in edges]
    shown = [edge for edge in edges if edge not in true] if task == "missing" else edges + false
    pairs = [*true, *false, true[0], ("p1", "p1"), ("p1", "stranger")]
    outcome = score(write("graph.csv", shown), write("pairs.csv", pairs), "out.csv")
    header, *rows = read("out.csv")
    scores = [float(row[2]) for row in rows]
    assert header == ["source", "target", "score"]
    assert [tuple(row[:2]) for row in rows] == pairs
    assert roc_auc_score([1] * len(true) + [0] * len(false), scores[:-3]) > 0.82
    assert scores[-3:-1] == pytest.approx([scores[0], 0])
    assert 0 < scores[-1] < 0.01 and max(scores) < 1
    assert "stranger" in outcome.notes[-1]


def test_with_no_list_the_likeliest_missing_edges_and_the_most_suspicious_are_found(model):
    cliques = [(a, b) for a in range(120) for b in range(a // 10 * 10, a)]
    missing, false = cliques[::60], [(node, node + 55) for node in range(0, 63, 7)]
    write("graph.csv", [edge for edge in cliques if edge not in missing] + false)
    for paths in [(model, "graph.csv", "out.csv"), ("graph.csv", "out.csv")]:
        score(*paths, top=9)
        header, *rows = read("out.csv")
        assert header == ["source", "target", "score", "verdict"]
        assert {(int(a), int(b), verdict) for a, b, _, verdict in rows} == {
            *((b, a, "missing") for a, b in missing),
            *((a, b, "suspicious") for a, b in false),
        }


@pytest.mark.parametrize(
    "links",
    [
        [(1, 2)],
        [(0, leaf) for leaf in range(1, 60)],
        [(node, node + 1) for node in range(0, 400, 2)],
        [(node, (node + 1) % 100) for node in range(100)] + [(200, 201), (300, 300)],
        [(a, b) for a in range(8) for b in range(a)],
    ],
    ids=["one edge", "star", "matching", "ring, pair and loner", "clique"],
)
def test_unusual_graphs(links):
    learn(write("graph.csv", links), "model.zarr", **SMALL)
    assert reconstruct("model.zarr", "graph.csv", "out.csv").figures["jaccard"] == 1
    score("graph.csv", "scores.csv")
    assert all(0 <= float(row[2]) <= 1 for row in read("scores.csv")[1:])


def test_refusals_leave_every_file_as_it_was(model, tmp_path):
    Path("mine.csv").write_text("source,target,weight\na,b,0.5\n")
    write("others.csv", [("x", "y")])
    factorize(np.random.default_rng(0).random((30, 5)), "matrix.zarr", rank=1)
    before = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for job, paths, options, cause in [
        (reconstruct, (model, "graph.csv", "graph.csv"), {}, "in use"),
        (reconstruct, (model, "graph.csv", "model.zarr/out.csv"), {}, "in use"),
        (reconstruct, (model, "graph.csv", "mine.csv"), {}, "not an earlier output"),
        (
            reconstruct,
            (model, "graph.csv", "out.csv"),
            {"memory": "200MB"},
            r"needs \d+MB of memory and 200MB",
        ),
        (reconstruct, (model, "graph.csv", "out.csv"), {"threshold": 2}, "threshold"),
        (reconstruct, (model, "missing.csv", "out.csv"), {}, "does not exist"),
        (reconstruct, ("matrix.zarr", "graph.csv", "out.csv"), {}, "network learn"),
        (score, (model, "graph.csv", "others.csv", "others.csv"), {}, "in use"),
        (score, (model, "graph.csv", "others.csv", "out.csv"), {}, "No node"),
        (score, (model, "graph.csv", "others.csv"), {}, "not an earlier output"),
        (score, (model, "graph.csv"), {}, "name of the output"),
        (score, ("graph.csv", "out.csv"), {"top": 0}, "--top"),
        (learn, ("graph.csv", "new.zarr"), {"motif_size": 2}, "motif size"),
        (learn, ("graph.csv", "new.zarr"), {"sampler": "gibbs"}, "pivot or glauber"),
        (learn, ("graph.csv", "mine.csv"), {}, "mine.csv"),
    ]:
        with pytest.raises(OrmfError, match=cause):
            job(*paths, **options)
    learn("graph.csv", "new.zarr", dry_run=True)
    reconstruct(model, "graph.csv", "out.csv", dry_run=True)
    score(model, "graph.csv", "graph.csv", "out.csv", dry_run=True)
    assert {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()} == before


def test_a_failed_write_keeps_the_earlier_file(tmp_path):
    (tmp_path / "out.csv").write_text("earlier")
    with pytest.raises(OSError, match="full"), replacing(tmp_path / "out.csv") as file:
        file.write(b"half")
        raise OSError("full")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["earlier"]


def test_the_options_load_no_library():
    script = "import sys, ormf.pipeline.jobs.images.options, ormf.pipeline.jobs.networks.options; print(*sys.modules)"
    assert "numpy" not in subprocess.check_output([sys.executable, "-c", script], text=True).split()
