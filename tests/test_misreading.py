"""Files as people and their tools write them. Each gives the right graph, or says what it leaves out."""

import json
import os
import subprocess
import sys

import networkx as nx
import numpy
import pytest

import remat_opt as ro
from remat_opt.studies.sweeps.table import Row
from tests.support.checks import need_module

pytestmark = pytest.mark.filterwarnings("error")
HEAD = "id,cost,size,inputs"


@pytest.fixture
def read(tmp_path):
    def read(content, **options):
        content = json.dumps(content) if isinstance(content, dict | list) else content
        (path := tmp_path / "graph").write_bytes(content.encode() if isinstance(content, str) else content)
        return ro.read_graph(path, **options)

    return read


def document(first=(), second=(), edges=(("a", "b"),), **graph):
    nodes = [
        {"id": name, "cost_cpu": 1, "cost_ram": 8, **dict(x)} for name, x in (("a", first), ("b", second))
    ]
    return {"graph": graph, "nodes": nodes, "edges": list(edges)}


def graphml(body="", edge="", default="directed", declaration="", name="a"):
    keys = "".join(
        f'<key id="{key}" attr.name="{key}"/>'
        for key in ("cost_cpu", "cost_ram", "FixedRAM", "Inputs", "Order")
    )
    data = '<data key="cost_cpu">1</data><data key="cost_ram">8</data>'
    return (
        f'{declaration}<graphml>{keys}<graph edgedefault="{default}">{body}<node id="{name}">{data}</node>'
        f'<node id="b">{data}</node><edge source="{name}" target="b" {edge}/></graph></graphml>'
    )


@pytest.mark.parametrize(
    "content",
    [
        *(document(**{name: 2048}) for name in ("FIXED_RAM", "fixedRam", "fixed-ram", "fixed_ram_bytes")),
        document(fixed_ram_kib=2),
        document(fixedRamKiB=2),
        document({"fixed_ram": 2048}),
        f"{HEAD},fixed_ram\na,1,8,,2048\nb,1,8,a,2048",
        f"{HEAD},Fixed RAM (KiB)\na,1,8,,2\nb,1,8,a,",
        graphml('<data key="FixedRAM">2048</data>'),
    ],
)
def test_fixed_ram_in_any_spelling_or_place(read, content):
    assert read(content).fixed_ram == 2048


@pytest.mark.parametrize(
    "content",
    [
        document(edges=(), ORDER=["b", "a"]),
        f"{HEAD},Order\na,1,8,,10\nb,1,8,,9",
        document({"order": 2}, {"order": 1}, ()),
    ],
)
def test_the_order(read, content):
    assert read(content).order == ("b", "a")


@pytest.mark.parametrize("inputs", [["a"], "a", "['a']"])
def test_inputs_on_a_node_are_edges(read, inputs):
    content = document(second={"Inputs": inputs}, edges=())
    for form in (content, {"nodes": content["nodes"]}, content["nodes"], document(second={"inputs": inputs})):
        assert read(form).edges == (("a", "b"),)


@pytest.mark.parametrize(
    ("heading", "cell", "attribute", "value"),
    [
        ("Workspace (MB)", "1.5", "workspace", 1_500_000),
        ("workspace [MiB]", "0.1", "workspace", 104_858),
        ("workspace_bytes", "50", "workspace", 50),
        ("workspaceKiB", "2", "workspace", 2048),
        ("workspace in kB", "2", "workspace", 2000),
        ("Output?", "yes", "output", True),
        ("Recomputable (yes/no)", "no", "recomputable", False),
        ("costEnergy (mJ)", "5", "cost_energy", 0.005),
        ("workspace", "NaN", "workspace", 0),
        ("backward", "1.0", "backward", True),
    ],
)
def test_a_heading_with_a_unit_or_another_spelling(read, heading, cell, attribute, value):
    assert getattr(read(f"{HEAD},{heading}\na,1,8,,{cell}").node("a"), attribute) == value


@pytest.mark.parametrize("heading", ["MB", "size (megabytes)", "MB per sample", "Memory (MB) fwd", "outMB"])
def test_a_mapped_column_keeps_its_unit(read, heading):
    assert read(f"id,cost,{heading},inputs\na,1,2,", attributes={"cost_ram": heading}).base_peak == 2_000_000


def test_a_mapped_column_in_a_vague_unit_is_refused(read):
    with pytest.raises(ro.GraphError, match="not clear"):
        read("id,cost,size (K),inputs\na,1,2,", attributes={"cost_ram": "size (K)"})


def test_the_defaults_that_networkx_keeps_from_graphml(read):
    graph = read(document({"workspace": 1}, node_default={"workspace": 50}))
    assert [node.workspace for node in graph.nodes] == [1, 50]


def test_a_table_as_json(read):
    rows = [{"id": 0, "cost": 1, "size": 8, "inputs": []}, {"id": 1, "cost": 1, "size": 8, "inputs": [0]}]
    assert read(rows).base_peak == 16
    with pytest.raises(ro.GraphError, match="JSON Lines"):
        read("\n".join(map(json.dumps, rows)))


def test_the_weights_of_an_onnx_model_are_an_input_too(cli, tmp_path):
    (model := tmp_path / "model.onnx").write_bytes(b"\x08\x09 location weights.bin")
    (weights := tmp_path / "weights.bin").write_bytes(b"weights")
    status, _, error = cli("convert", model, "--output", weights)
    assert (status, "also an input" in error, weights.read_bytes()) == (2, True, b"weights")


def test_units_of_the_main_columns(read):
    graph = read(
        "id,Time (ms),Size (KiB),inputs,page_in_time (s),producedBy\na,2,3,,1,\nb,,1,,1,a",
        attributes={"cost_cpu": "Time (ms)"},
    )
    assert (graph.seconds_per_cost, graph.base_cost, graph.base_peak) == (1e-3, 2, 4096)
    assert (graph.node("a").page_in_time, graph.node("b").produced_by) == (1000, "a")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (document({"recomputeable": False}), "'recomputable'"),
        (document({"is_output": True}), "'output'"),
        (document({"scratch_size": 9}), "'workspace'"),
        (document({"workspace": 1, "workspace_mb": 9}), "'workspace'"),
        (document({"inputs": [[3, 4]]}), "'inputs'"),
        (document(fixed_memory=9), "'fixed_ram'"),
        (document(memory={"fixed_ram": 9}), "do not nest"),
        (document({"attrs": {"workspace": 9}}), "do not nest"),
        (document(units="MB"), "Sizes are bytes"),
        (f"Sizes in MB\n{HEAD}\na,1,8,", "Sizes are bytes"),
        (f"{HEAD},size_unit\na,1,8,,KiB", "Sizes are bytes"),
        ("id,inputs,cost,size,workspace\n0,,1,100\n1,0,2,200\n2,0,1,3,400", "quotes"),
        (document(orders=["a", "b"]), "'order'"),
        (f"{HEAD},Workspace (Mbit)\na,1,8,,50", "'workspace'"),
        (f"fixed_ram,1000\n{HEAD}\na,1,8,", "above the header"),
        (f"{HEAD},note\na,1,8,,x\nb,1,8,,y\nc,1,8,a,b", "quotes"),
        (f"{HEAD},note\n0,1,8,,x\n1,1,8,,y\n2,1,8,0,1", "quotes"),
        (f"{HEAD},parents\na,1,8,,\nb,2,8,,a\nc,1,8,,b", "no edges"),
        (
            document(second={"inputs": ["a"]}, edges=[("a", "c")])
            | {
                "nodes": [
                    *document(second={"inputs": ["a"]})["nodes"],
                    {"id": "c", "cost_cpu": 1, "cost_ram": 1},
                ]
            },
            "add edges",
        ),
    ],
)
def test_what_is_left_out_is_a_warning(read, content, words):
    with pytest.warns(UserWarning, match=words):
        read(content)


def test_so_it_is_from_networkx():
    graph = nx.DiGraph(Fixed_RAM=9)
    graph.add_node("a", cost_cpu=1, cost_ram=8)
    with pytest.warns(UserWarning, match="'fixed_ram'"):
        ro.Graph.from_networkx(graph)


def test_other_attributes_are_kept_in_silence(read):
    extra = {
        "op": "conv",
        "output_shape": [1],
        "layer": 3,
        "flops": 9,
        "device": "cpu",
        "dtype": "f32",
        "parts": 1,
    }
    assert read(document(extra, description="x", batch_size=4)).node("a").extra == extra


def test_a_saved_graph_keeps_its_extras_as_they_were(tmp_path):
    extra = {"workspace_bytes": 50, "inputs": ["b"]}
    graph = ro.Graph([ro.Node("a", 1, 8, extra=extra), ro.Node("b", 1, 8)], extra={"Fixed_RAM": 9})
    ro.write_graph(graph, tmp_path / "graph.json")
    with pytest.warns(UserWarning, match="is not used"):
        again = ro.read_graph(tmp_path / "graph.json")
    assert (again, again.node("a").extra, again.extra) == (graph, extra, graph.extra)


@pytest.mark.parametrize(
    ("content", "words"),
    [
        *((f"{HEAD}\na,1,8,\nb,2,8,a\n{name},3,16,", "sum") for name in ("Sum", "Total:", "Gesamt", "合计")),
        (f"{HEAD}\nAverage,1.5,8,\na,1,8,\nb,2,8,a", "sum"),
        (f"{HEAD},fixed_ram\na,1,8,,1\nb,1,8,a,2", "both 1 and 2"),
        (f"{HEAD},workspace\n0,1,8,,\n1,1,8,,\n2,1,8,0,1,", "Quote"),
        (f"{HEAD},page_in_time (ms)\na,1,8,,2", "costs have none"),
        (document(second={"inputs": ["z"]}, edges=()), "'z'"),
        (document() | {"Fixed RAM": 9}, "top level"),
        (document() | {"metadata": {"fixed_ram": 9}}, "top level"),
        (f"{HEAD}\na,1,8,\nfixed_ram,0,1000,", "Make it a column"),
        (f"{HEAD},fixed_ram\na,1,8,,5\nb,1,8,a,5\nc,1,8,b,", "Some of its nodes"),
        (f"{HEAD},cost_ram\na,1,8,,9", "twice"),
        (graphml(default="undirected"), "undirected"),
        (graphml(edge='directed="0"'), "undirected"),
    ],
)
def test_what_cannot_be_known_is_refused(read, content, words):
    with pytest.raises(ro.GraphError, match=words):
        read(content)


def test_a_node_may_be_called_sum(read):
    assert read(f"{HEAD}\na,1,8,\ntotal,1,8,\nsum,2,16,a total").order == ("a", "total", "sum")


def test_an_edge_can_be_directed_by_itself(read):
    assert read(graphml(default="undirected", edge='directed="true"')).edges == (("a", "b"),)


@pytest.mark.parametrize("ids", [["a", "b b", "c,c", "d"], [0, 1, 2, 3]])
@pytest.mark.parametrize("kind", ["list", "tuple", "set", "array", "scalars"])
@pytest.mark.parametrize("how", [{}, {"index": False, "na_rep": "NaN"}, {"sep": ";", "decimal": ","}])
def test_what_pandas_writes(read, ids, kind, how):
    need_module("pandas")
    import pandas

    make = {
        "list": list,
        "tuple": tuple,
        "set": set,
        "array": numpy.array,
        "scalars": lambda x: list(numpy.array(x)),
    }
    reads = [[], ids[:1], ids[:2], ids[1:3]]
    flags = {"workspace": [None, 64, None, None], "output": [None, None, None, 1]}
    table = pandas.DataFrame(
        {"id": ids, "cost": 1.5, "size": 8, "inputs": list(map(make[kind], reads)), **flags}
    )
    nodes = [ro.Node(x, 1.5, 8, workspace=64 * (x == ids[1]), output=x == ids[3]) for x in ids]
    expected = ro.Graph(nodes, [(u, v) for v, sources in zip(ids, reads, strict=True) for u in sources])
    assert read(table.to_csv(**how)) == expected


@pytest.mark.parametrize("how", [{}, {"sep": ";", "decimal": ","}])
def test_pandas_with_one_input_each_and_the_index_as_id(read, how):
    need_module("pandas")
    import pandas

    table = pandas.DataFrame({"cost": 1.5, "size": 8, "inputs": [None, 0, 1]})
    assert read(table.to_csv(**how)).edges == ((0, 1), (1, 2))


def test_thirty_thousand_inputs_in_one_cell(read):
    names = [f"n{number}" for number in range(30_000)]
    rows = [HEAD, *(f"{name},1,8," for name in names), f"end,1,8,{' '.join(names)}"]
    assert len(read("\n".join(rows)).edges) == 30_000


@pytest.mark.parametrize(
    ("encoding", "name"), [("ISO-8859-2", "łącze"), ("windows-1251", "слой"), ("Shift_JIS", "層")]
)
def test_an_encoding_that_xml_declares_or_the_user_names(read, encoding, name):
    declaration = f'<?xml version="1.0" encoding="{encoding}"?>'
    assert read(graphml(declaration=declaration, name=name).encode(encoding)).order[0] == name
    assert read(f"{HEAD}\n{name},1,8,".encode(encoding), encoding=encoding).order == (name,)


def test_a_wrong_encoding_is_refused(read):
    with pytest.raises(ro.GraphError, match="not text in utf-8"):
        read(f"{HEAD}\né,1,8,".encode("cp1252"), encoding="utf-8")
    with pytest.raises(ro.OptionError, match="Unknown encoding"):
        read(HEAD, encoding="latin-99")


@pytest.mark.parametrize("method", ["adaptive", "checkmate", "rounding", "search", "knapsack"])
def test_the_tiniest_costs(method):
    chain = ro.examples.chain(4)
    graph = ro.Graph([ro.Node(x.id, 1e-320, 1, backward=x.backward) for x in chain.nodes], chain.edges)
    result = ro.solve(graph, 5, method, work_limit=0.1)
    assert result.peak_ram <= 5
    assert result.lower_bound is None or result.lower_bound <= 10 * 1e-320
    assert result.status == "feasible" or result.cost == 10 * 1e-320


@pytest.mark.parametrize(
    ("name", "value"), [("graph", None), ("overhead", "n/a"), ("cost", float("nan")), ("budget", [])]
)
def test_a_damaged_sweep_is_refused(tmp_path, name, value):
    table = ro.Sweep([Row(graph="g", budget=4, asked="4", method="m", solver=None)]).to_dict()
    table["rows"][0][name] = value
    (path := tmp_path / "sweep.json").write_text(json.dumps(table))
    with pytest.raises(ro.PlanError, match=f"row 1 has .* as its {name}"):
        ro.read_sweep(path)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("solve g.json --budget 4 --output ./g.json", "also an input"),
        ("solve g.json --budget 4 --output link.json", "also an input"),
        ("solve example:chain:4 --budget 4 --constraints g.json --output g.json", "also an input"),
        ("solve g.json --budget 4 --output other.onnx", "writes ONNX"),
        ("min-memory g.json --output g.json", "also an input"),
        ("max-batch g.json --budget 9 --output p.json --graph-output p.json", "another output"),
        ("max-batch g.json --budget 9 --graph-output g.csv", "written as JSON"),
        ("convert g.json --output g.json", "also an input"),
        ("sweep g.json --budgets 4 --output g.json", "also an input"),
        ("sweep g.json --budgets 4 --output t.json --journal t.json", "another output"),
        ("bench g.json --output g.json", "also an input"),
        ("plot graph absent.json --output g.bmp", "Cannot tell the format"),
        ("trace absent:model --output g.graphml", "written as JSON"),
        ("info example:transformer:99999", "the limit"),
        ("info example:lstm:99999", "the limit"),
    ],
)
def test_nothing_is_lost_or_begun(cli, tmp_path, monkeypatch, command, words):
    monkeypatch.chdir(tmp_path)
    ro.write_graph(ro.examples.chain(4), "g.json")
    os.symlink("g.json", "link.json")
    status, _, error = cli(*command.split())
    assert (status, words in error) == (2, True), error
    assert (sorted(os.listdir()), ro.read_graph("g.json")) == (["g.json", "link.json"], ro.examples.chain(4))


@pytest.mark.parametrize("redirection", [">&-", ">/dev/full"])
@pytest.mark.parametrize("command", ["info example:chain:4", "solvers"])
def test_a_standard_output_that_fails_is_one_line(command, redirection):
    if not os.path.exists("/dev/full"):
        pytest.skip("no full device")
    line = f"'{sys.executable}' -m remat_opt {command} {redirection}"
    done = subprocess.run(line, shell=True, capture_output=True, text=True)
    assert (done.returncode, done.stderr.count("\n"), "tandard output" in done.stderr) == (2, 1, True)
