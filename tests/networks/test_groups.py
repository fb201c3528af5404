from itertools import combinations

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import average_precision_score

from ormf.errors import OrmfError
from ormf.pipeline.networks import score

ENDS = ["node_a", "node_b", "node_c"]


def history(count=3000):
    """Ten teams of six meet in pairs, and now and then in threes. Each 600 meetings, half are formed anew."""
    rng, teams, groups = np.random.default_rng(0), np.arange(60).reshape(10, 6), []
    for number in range(count):
        if number % 600 == 300:
            moved = rng.choice(10, 5, replace=False)
            teams[moved] = rng.permutation(teams[moved].ravel()).reshape(5, 6)
        groups.append(sorted(rng.choice(rng.choice(teams), 2 + (rng.random() < 0.1), replace=False).tolist()))
    return groups


def table(groups):
    rows = [(10 * number, f"g{number}", node) for number, group in enumerate(groups) for node in group]
    return pd.DataFrame(rows, columns=["time", "group", "node"])


def test_triples_that_will_meet_rank_above_those_whose_pairs_met_long_ago(tmp_path):
    known, later = history()[:2400], history()[2400:2700]
    counts = pd.Series([pair for group in known for pair in combinations(group, 2)]).value_counts().to_dict()
    products = {
        (a, b, c): counts.get((a, b), 0) * counts.get((a, c), 0) * counts.get((b, c), 0)
        for a, b, c in combinations(range(60), 3)
    }
    rows = [triple for triple, product in products.items() if product and list(triple) not in known]
    met, graph = next(group for group in known if len(group) == 3), tmp_path / "groups.csv"
    table(known).sample(frac=1, random_state=0).to_csv(graph, index=False)
    np.savetxt(tmp_path / "triples.txt", [*rows, met, (0, 0, 1), (0, 1, 99)], "%d")
    score(graph, tmp_path / "triples.txt", tmp_path / "out.csv")
    found, truth = pd.read_csv(tmp_path / "out.csv"), [list(triple) in later for triple in rows]
    assert found["score"].tolist()[-3:] == [1, 0, 0]
    baseline = average_precision_score(truth, [products[triple] for triple in rows])
    assert average_precision_score(truth, found["score"][:-3]) > 1.5 * baseline

    table(known).drop(columns="time").to_parquet(tmp_path / "groups.parquet")
    outcome = score(tmp_path / "groups.parquet", tmp_path / "out.csv", top=10)
    best = found[:-3].nlargest(10, "score")[ENDS]
    assert pd.read_csv(tmp_path / "out.csv")[ENDS].values.tolist() == best.values.tolist()
    assert "oldest" in outcome.notes[0]


def test_a_history_in_which_no_triple_closes_is_refused(tmp_path):
    table([[0, 1], [1, 2], [0, 2], [3, 4, 5]]).to_csv(tmp_path / "groups.csv", index=False)
    with pytest.raises(OrmfError, match="longer history"):
        score(tmp_path / "groups.csv", tmp_path / "out.csv")
