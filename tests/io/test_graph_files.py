"""Graphs as people really save them, their mistakes, and the limits."""

import gzip
import json
import tracemalloc

import networkx as nx
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import remat_opt as ro
from tests.support.graphs import random_graph

CLEAN = ro.Graph(
    [ro.Node("größe", 1.5, 1024), ro.Node("b", 2, 2_500_000), ro.Node("c", 0.25, 8, output=True)],
    [("größe", "b"), ("größe", "c"), ("b", "c")],
)
DOCUMENT = nx.node_link_data(CLEAN.to_networkx())
if "links" in DOCUMENT:  # the default before networkx 3.6
    DOCUMENT["edges"] = DOCUMENT.pop("links")
JSON = json.dumps(DOCUMENT, indent=1, ensure_ascii=False)
GRAPHML = "\n".join(nx.generate_graphml(CLEAN.to_networkx()))
CSV = "id,cost,size,inputs,output\ngröße,1.5,1024,,\nb,2,2500000,größe,\nc,0.25,8,größe b,true\n"


@pytest.fixture
def read(tmp_path):
    def run(content, **options):
        (tmp_path / "graph").write_bytes(content if isinstance(content, bytes) else content.encode())
        return ro.read_graph(tmp_path / "graph", **options)

    return run


def document(**changes):
    return json.dumps({key: value for key, value in (DOCUMENT | changes).items() if value is not None})


def with_node(**changes):
    return document(nodes=[DOCUMENT["nodes"][0] | changes, *DOCUMENT["nodes"][1:]])


@pytest.mark.parametrize("text", [JSON, GRAPHML, CSV], ids=["json", "graphml", "csv"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_line_ends_and_gzip(read, text, encoding, newline):
    data = text.replace("\n", newline).encode(encoding)
    assert read(data) == read(gzip.compress(data)) == CLEAN


@pytest.mark.parametrize(
    "text",
    [
        document(edges=None, links=DOCUMENT["edges"]),
        document(edges=DOCUMENT["edges"] * 2),
        document(edges=list(map(list, CLEAN.edges))),
        document(nodes=DOCUMENT["nodes"][::-1]),
        with_node(cost_ram=1024.0),
        with_node(cost_ram="1024"),
        JSON.replace('"output"', '"Output"'),
        "Layers, v2\n\n ID ;Size (bytes);COST;Inputs;Output\n\n"
        'größe;1.024;1,5\n;;;\nb;2.500.000;2;größe\nc;8;0,25;"b;größe";TRUE',
        "sep=\t\nname\tcost\tsize\tinputs\toutput\t\n"
        "größe\t1.5\t1,024\t\t\nb\t2\t2 500 000\tgröße\nc\t.25\t8\tb, größe\tyes",
        CSV.replace("größe b", "\"['größe', 'b']\"").replace("2500000", '"2,500,000"'),
    ],
)
def test_other_spellings_of_the_same_graph(read, text):
    assert read(text) == CLEAN


def test_graphml_keeps_every_attribute_and_integer_ids(read):
    for graph in (ro.examples.chain(3), *(random_graph(seed, paging=True) for seed in range(5))):
        assert read("\n".join(nx.generate_graphml(graph.to_networkx()))) == graph


@pytest.mark.parametrize(
    "text", [JSON, GRAPHML, CSV.replace("cost", "cost_cpu")], ids=["json", "graphml", "csv"]
)
def test_a_users_own_attribute_names(read, text):
    assert read(text.replace("cost_cpu", "Millis"), attributes={"cost_cpu": "millis"}) == CLEAN


def test_an_ambiguous_number_needs_the_decimal_mark(read):
    text = "id;cost;size;inputs\na;1,024;8;\n"
    with pytest.raises(ro.GraphError, match=r"Line 2: '1,024' reads two ways"):
        read(text)
    assert [read(text, decimal=mark).base_cost for mark in ",."] == [1.024, 1024]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (document(edges=[*DOCUMENT["edges"], ["c", "b"]]), "cycle: 'b' -> 'c' -> 'b'"),
        (document(edges=[["b", "z"]]), "'z', which is not a node"),
        (document(edges=None), "no list of"),
        (document(directed=False), "undirected"),
        (document(format="remat-opt-graph", version=4), "Upgrade"),
        (with_node(id="b"), "'b' appears twice"),
        (with_node(cost_ram=-1), "from 0 to"),
        (with_node(cost_cpu=float("nan")), "from 0 to"),
        (with_node(cost_ram=2**64), "from 0 to"),
        (with_node(cost_ram=1.5), "whole number"),
        (with_node(output="maybe"), "true or false"),
        (JSON.replace('"cost_ram": 8', '"cost_ram": 8, "cost_ram": 9'), "appears twice"),
        (JSON[:-20], "not complete JSON"),
        (GRAPHML[:-20], "not complete XML"),
        ('<!DOCTYPE g [<!ENTITY a "b">]>' + GRAPHML, "entities"),
        ("", "empty"),
        ('{"nodes": ' + "[" * 10**5, "nests over 100"),
        ("<a>" * 10**5, "nests over 100"),
        (CSV.replace("size", "size (Mbit)"), "not clear"),
        (CSV.replace("size", "memory"), "lacks the columns: size"),
        (CSV.replace("größe b,true", "größe,b,true"), "under no heading"),
        (CSV.replace("2500000", "2.5E+06"), "rounded by a spreadsheet"),
        (CSV + "Total,3.75,2501032,,", "looks like a sum"),
        (CSV.replace("0.25", '"0,25"'), "mix decimal marks"),
    ],
    ids=lambda value: value[:20],
)
def test_a_mistake_is_one_line_and_status_2(cli, tmp_path, text, cause):
    graph, plan = tmp_path / "graph", tmp_path / "plan.json"
    graph.write_text(text, encoding="utf-8")
    plan.write_text("old")
    status, out, error = cli("solve", graph, "--budget", "100%", "--output", plan)
    assert (status, out, error.count("\n"), plan.read_text()) == (2, "", 1, "old")
    assert cause in error


@pytest.mark.parametrize(
    ("flags", "hint"),
    [
        ("--budget 8GiG", "'GiB'"),
        ("--budget 4 --method chekmate", "'checkmate'"),
        ("--budget 4 --solver hihgs", "'highs'"),
        ("--budget 4 --storage nvm", "'nvme'"),
        ("--budget 4 --time-limit -1", "at least 0"),
        ("--budget 4 --method chen-sqrt --set liner=true", "'linear'"),
    ],
)
def test_a_misspelling_suggests_the_nearest(cli, flags, hint):
    status, _, error = cli("solve", "example:chain:4", *flags.split())
    assert (status, hint in error) == (2, True)


def test_an_unwritable_output_is_found_before_the_graph_is_read(cli, tmp_path):
    status, _, error = cli("solve", "missing.json", "--budget", 4, "--output", tmp_path / "no" / "plan.json")
    assert (status, "Cannot write" in error) == (2, True)


@pytest.mark.parametrize(
    ("change", "cause"), [({"version": 5}, "Upgrade"), ({"fingerprint": "0"}, "another graph")]
)
def test_a_plan_from_elsewhere(cli, tmp_path, change, cause):
    (tmp_path / "plan.json").write_text(json.dumps(ro.solve(CLEAN, "100%").to_dict() | change))
    ro.write_graph(CLEAN, tmp_path / "graph.json.gz")
    status, _, error = cli("check", tmp_path / "graph.json.gz", tmp_path / "plan.json")
    assert (status, cause in error) == (2, True)


def test_a_file_that_unpacks_past_the_limit_takes_little_memory(read):
    bomb = gzip.compress(b" " * 2**20) * 300
    tracemalloc.start()
    try:
        with pytest.raises(ro.GraphError, match="over 256 MiB"):
            read(bomb)
        assert tracemalloc.get_traced_memory()[1] < 2**24
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("text", [JSON, GRAPHML, CSV], ids=["json", "graphml", "csv"])
def test_too_many_nodes(read, text, monkeypatch):
    monkeypatch.setattr("remat_opt._support.reading.MAX_NODES", 2)
    with pytest.raises(ro.GraphError, match="over 2 nodes"):
        read(text)


def test_too_many_rows_are_refused_before_any_is_kept(read, monkeypatch):
    monkeypatch.setattr("remat_opt._support.reading.MAX_NODES", 20_000)
    content = ("id,cost,size,inputs\n" + "".join(f"{row},1,8,\n" for row in range(20_001))).encode()
    read(CSV)  # so that imports are not measured
    tracemalloc.start()
    try:
        with pytest.raises(ro.GraphError, match="over 20,000 nodes"):
            read(content)
        assert tracemalloc.get_traced_memory()[1] < 8 * len(content)
    finally:
        tracemalloc.stop()


fuzzing = settings(suppress_health_check=[HealthCheck.function_scoped_fixture], max_examples=300)
SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=5)
VALUES = st.recursive(
    SCALARS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=5,
)


def assert_read_or_refused(read):
    """Any other exception fails the test."""
    try:
        outcome = read()
    except ro.RematError as error:
        outcome = str(error).endswith((".", "?"))
    assert outcome


@fuzzing
@given(st.sampled_from([JSON, GRAPHML, CSV]), st.floats(0, 1), st.integers(0, 12), st.binary(max_size=6))
def test_damaged_bytes(read, text, where, cut, patch):
    data = text.encode()
    start = int(where * len(data))
    assert_read_or_refused(lambda: read(data[:start] + patch + data[start + cut :]))


@fuzzing
@given(
    st.sampled_from(
        ["id", "cost_cpu", "cost_ram", "produced_by", "output", "order", "fixed_ram", "edges", "graph"]
    ),
    VALUES,
)
def test_any_value_in_a_graph(read, key, value):
    for text in (with_node(**{key: value}), document(graph={key: value}), document(**{key: value})):
        assert_read_or_refused(lambda: read(text))  # noqa: B023


PLAN = {
    "format": "remat-opt-plan",
    "version": 1,
    "status": "feasible",
    "budget": 4,
    "steps": [["compute", "b"]],
}


@fuzzing
@given(
    st.sampled_from([*PLAN, "storage", "objective", "max_slowdown", "cost", "reorder", "fingerprint"]), VALUES
)
def test_any_value_in_a_plan(tmp_path, key, value):
    (tmp_path / "plan.json").write_text(json.dumps(PLAN | {key: value}))
    assert_read_or_refused(lambda: ro.simulate(CLEAN, ro.read_plan(tmp_path / "plan.json")))
