import gzip

import h5py
import numpy as np
import pytest
import scipy.io
from scipy import sparse

from ormf.errors import OrmfError
from ormf.pipeline.jobs.networks.reading import read_network

NUMBERS = [("1", "2"), ("2", "3"), ("1", "3"), ("3", "10")]
NAMES = [("Ann", "Bob"), ("Bob", "NA"), ("Ann", "NA"), ("NA", "Zoë")]


def edges_in(path):
    network = read_network(path)
    return {frozenset(network.labels[node] for node in edge) for edge in network.graph.edges()}


def edges_of(tmp_path, text):
    (tmp_path / "edges.txt").write_bytes(text.encode())
    return edges_in(tmp_path / "edges.txt")


@pytest.mark.parametrize("edges", [NUMBERS, NAMES])
@pytest.mark.parametrize(
    ("top", "row"),
    [
        ("", "{0},{1}\n"),
        ("", "{0} {1}\n"),
        ("", "  {0} \t  {1} \r\n\r\n"),
        ("", "{0}, {1},\r"),
        ("", '"{0}";"{1}";0,5\n'),
        ("", "{0},{1}\n{1},{0}\n{0},{0}\n"),
        ("", "{0} {1} {{'weight': 1, 'kind': 'x'}}\n"),
        ("\ufeffSource|Target\n", "{0}|{1}\n"),
        ("# Nodes: 4, edges: 4\n# FromNodeId\tToNodeId\n", "{0}\t{1}\n"),
        ("% sym unweighted\n#no space\n", "{0} {1}\n"),
        ("Friends, as of May\n\nfrom,to\n", "{0},{1}\n"),
        ("Our friends,\n,\n", "{0},{1}\n"),
        ("node_1,node_2\n", "{0},{1}\n"),
        ("person,friend,years\n", "{0},{1},3\n"),
        (",person,friend\n", "{2},{0},{1}\n"),
        ("Id,Target,Type,Source\n", "{2},{1},Undirected,{0}\n"),
        ("", ",{0},{1}\n"),
    ],
)
def test_lists_as_people_save_them(tmp_path, edges, top, row):
    text = top + "".join(row.format(*edge, number) for number, edge in enumerate(edges))
    assert edges_of(tmp_path, text) == set(map(frozenset, edges))


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        ("007,7\n7,7.0\n", [("007", "7"), ("7", "7.0")]),
        ('"Lee, Ann",New York\nNew York,Bo\n', [("Lee, Ann", "New York"), ("New York", "Bo")]),
        ("Lee, Ann\tDoe, Jo\nDoe, Jo\tBo, A\n", [("Lee, Ann", "Doe, Jo"), ("Doe, Jo", "Bo, A")]),
        ("# tags\n#a1,#b1\n#b1,c\n", [("#a1", "#b1"), ("#b1", "c")]),
        ("%CD4,b\n#note\nb,c\n", [("%CD4", "b"), ("b", "c")]),
        ("n1,n2\nn3,n4\n", [("n1", "n2"), ("n3", "n4")]),
        ("who,whom\n1,2\n", [("1", "2")]),
        ('"a,1"|"b"|"1,5"\n"b"|"c,2"|"2,5"\n', [("a,1", "b"), ("b", "c,2")]),
        ("a,b\n", [("a", "b")]),
    ],
)
def test_labels_are_text(tmp_path, text, edges):
    assert edges_of(tmp_path, text) == set(map(frozenset, edges))


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16"])
def test_a_long_list_from_windows(tmp_path, monkeypatch, encoding):
    monkeypatch.setattr("ormf.pipeline.jobs.networks.edge_lists._BLOCK_BYTES", 50)
    edges = [(f"n{n}", f"n{n + 1}") for n in range(40)] + NAMES
    text = "source,target\r\n" + "".join(f"{a},{b}\r\n" for a, b in edges)
    (tmp_path / "edges.csv").write_bytes(text.encode(encoding))
    assert edges_in(tmp_path / "edges.csv") == set(map(frozenset, edges))
    (tmp_path / "edges.csv").write_bytes(f"{text}alone\r\n".encode(encoding))
    with pytest.raises(OrmfError, match="Line 46"):
        read_network(tmp_path / "edges.csv")


def test_a_first_row_that_may_be_a_header_is_mentioned(tmp_path):
    (tmp_path / "edges.csv").write_text("person,friend\nAnn,Bob\nBob,Cy\n")
    assert "first row" in read_network(tmp_path / "edges.csv").notes[0]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "no edge"),
        (b"source,target\n", "no edge"),
        (b"1,1\n", "no edge"),
        (b"1,2\n2,3\n4\n3,1\n", "Line 3"),
        (b"1,2\n,3\n3,1\n4,1\n", "Line 2"),
        (b"a b\nb c\nNew York c\nc d\nd e\n", "Line 3"),
        ("1,2\n".encode("utf-16-le"), "UTF-8"),
        (b"0,1,1,0\n1,0,1,0\n1,1,0,1\n0,0,1,0\n", "adjacency matrix"),
        (b"%%MatrixMarket matrix coordinate pattern general\n2 3 1\n1 2\n", "square"),
    ],
)
def test_refusals_name_the_cause(tmp_path, content, cause):
    (tmp_path / "edges.csv").write_bytes(content)
    with pytest.raises(OrmfError, match=cause):
        read_network(tmp_path / "edges.csv")


def test_matrices_number_their_nodes_from_one(tmp_path):
    rows, columns = np.array(NUMBERS, int).T - 1
    matrix = sparse.coo_array(([1.0, 2, 1, 1, 0], ([*rows, 5], [*columns, 6])), shape=(11, 11)).tocsc()
    scipy.io.mmwrite(tmp_path / "a.mtx", matrix)
    (tmp_path / "a.mtx.gz").write_bytes(gzip.compress((tmp_path / "a.mtx").read_bytes()))
    (tmp_path / "a.txt.gz").write_bytes(gzip.compress("\n".join(map(" ".join, NUMBERS)).encode()))
    scipy.io.savemat(tmp_path / "sparse.mat", {"links": matrix, "year": 2005, "info": np.ones((11, 7))})
    scipy.io.savemat(tmp_path / "dense.mat", {"A": matrix.toarray(), "B": np.eye(3)})
    scipy.io.savemat(tmp_path / "suite.mat", {"Problem": {"A": matrix, "name": "x"}})
    with h5py.File(tmp_path / "new.mat", "w", userblock_size=512) as root:
        group = root.create_group("A")
        group.attrs["MATLAB_sparse"] = 11
        group["data"], group["ir"], group["jc"] = (
            matrix.data,
            matrix.indices.astype("u8"),
            matrix.indptr.astype("u8"),
        )
    with (tmp_path / "new.mat").open("r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file".ljust(124) + b"\x00\x02IM")
    for path in tmp_path.iterdir():
        assert edges_in(path) == set(map(frozenset, NUMBERS)), path.name


def test_an_ambiguous_matlab_file_is_refused(tmp_path):
    scipy.io.savemat(tmp_path / "two.mat", {"B": np.eye(3), "C": np.eye(4)})
    with pytest.raises(OrmfError, match="B, C"):
        read_network(tmp_path / "two.mat")


def test_an_accent_is_the_same_in_one_character_or_two(tmp_path):
    one, two = "Zo\u00eb", "Zoe\u0308"
    edges = edges_of(tmp_path, f"source,target\nAnn,{two}\n{one},Bob\n")
    assert edges == {frozenset(("Ann", two)), frozenset(("Bob", two))}
    network = read_network(tmp_path / "edges.txt")
    assert list(network.nodes_of([one, two])) == [network.labels.index(two)] * 2
    assert not network.notes


def test_labels_that_differ_in_case_stay_apart_and_are_named(tmp_path):
    edges = edges_of(tmp_path, "source,target\nAnn,Bob\nANN,Cy\n")
    assert edges == {frozenset(("Ann", "Bob")), frozenset(("ANN", "Cy"))}
    assert "'ANN' and 'Ann' are two nodes" in read_network(tmp_path / "edges.txt").notes[0]


def test_a_matrix_market_banner_alone_is_refused(tmp_path):
    with pytest.raises(OrmfError, match="no line with its size"):
        edges_of(tmp_path, "%%MatrixMarket matrix coordinate pattern symmetric\n")
