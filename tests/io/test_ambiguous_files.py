"""Files as people and their tools write them. Each gives the right graph, or is refused."""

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


@pytest.mark.parametrize(
    "heading",
    ["MB", "size (megabytes)", "MB per sample", "Memory (MB) fwd", "outMB", "Size (MBytes)", "RAM in MByte"],
)
def test_a_mapped_column_keeps_its_unit(read, heading):
    assert read(f"id,cost,{heading},inputs\na,1,2,", attributes={"cost_ram": heading}).base_peak == 2_000_000


@pytest.mark.parametrize(
    "heading",
    [
        *("size (K)", "Taille (Mo)", "taille_mo", "Size (MBit)", "Größe in Mbit", "Размер МБ", "size/1024"),
        *("Size [x1000]", "size (10^6 bytes)", "K bytes", "thousands of bytes", "sizemb", "size (%)"),
        *("大小\uff08兆字节\uff09", "size (MB or MiB)", "size, pages", "size_elements"),
    ],
)
def test_a_mapped_column_in_a_vague_unit_is_refused(read, heading):
    with pytest.raises(ro.GraphError, match="not clear"):
        read(f"id;cost;{heading};inputs\na;1;2;", attributes={"cost_ram": heading})


@pytest.mark.parametrize("heading", ["Memory", "Output size", "activation_bytes", "Größe (Byte)"])
def test_a_mapped_column_is_otherwise_in_bytes(read, heading):
    assert read(f"id,cost,{heading},inputs\na,1,2,", attributes={"cost_ram": heading}).base_peak == 2


def test_a_mapped_name_must_be_there_but_may_be_empty(read):
    content = f"{HEAD},temp\na,1,8,,"
    assert read(content, attributes={"workspace": "temp"}).base_peak == 8
    with pytest.raises(ro.GraphError, match="no 'tmp'"):
        read(content, attributes={"workspace": "tmp"})


def test_the_defaults_that_networkx_keeps_from_graphml(read):
    graph = read(document({"workspace": 1}, node_default={"workspace": 50}))
    assert [node.workspace for node in graph.nodes] == [1, 50]


def test_a_table_as_json(read):
    rows = [{"id": 0, "cost": 1, "size": 8, "inputs": []}, {"id": 1, "cost": 1, "size": 8, "inputs": [0]}]
    assert read(rows).base_peak == 16
    with pytest.raises(ro.GraphError, match="JSON Lines"):
        read("\n".join(map(json.dumps, rows)))


def test_units_of_the_main_columns(read):
    graph = read(
        "id,Time (ms),Size (KiB),inputs,page_in_time (s),producedBy\na,2,3,,1,\nb,,1,,1,a",
        attributes={"cost_cpu": "Time (ms)"},
    )
    assert (graph.seconds_per_cost, graph.base_cost, graph.base_peak) == (1e-3, 2, 4096)
    assert (graph.node("a").page_in_time, graph.node("b").produced_by) == (1000, "a")


DOUBTFUL = [
    (document({"recomputeable": False}), "recomputeable", "'recomputable'"),
    (document({"is_output": True}), "is_output", "'output'"),
    (document({"scratch_size": 9}), "scratch_size", "'workspace'"),
    (document({"workspace": 0, "workspace_mb": 9}), "workspace_mb", "twice"),
    (document({"inputs": [[3, 4]]}), "inputs", "'inputs'"),
    (document({"inputs": ["z"]}), "inputs", "'z', which is not a node"),
    (document({"order": "C"}), "order", "order is 'C'"),
    (document({"attrs": {"workspace": 9}}), "attrs", "do not nest"),
    (document(fixed_memory=9), "fixed_memory", "'fixed_ram'"),
    (document(memory={"fixed_ram": 9}), "memory", "do not nest"),
    (document(outputs=["a"]), "outputs", "'output'"),
    (document(orders=["a", "b"]), "orders", "'order'"),
    (document(units="MB"), "units", "is a unit"),
    (document(time_unit="ms"), "time_unit", "is a unit"),
    (document(note="all sizes in KiB"), "note", "is a unit"),
    (f"{HEAD},size_unit\na,1,8,,B\nb,1,8,a,Mo", "size_unit", "is a unit"),
    (f"{HEAD},Einheit\na,1,8,,\nb,1,8,a,MB", "Einheit", "is a unit"),
    (f"{HEAD},Workspace (Mbit)\na,1,8,,50\nb,1,8,a,", "Workspace (Mbit)", "not clear"),
    (f"{HEAD},Output\na,1,8,,3x3\nb,1,8,a,", "Output", "true or false"),
    (f"{HEAD},layer\na,1,8,,a\nb,1,8,a,a", "layer", "Quote"),
]


@pytest.mark.parametrize(("content", "name", "words"), DOUBTFUL)
def test_what_looks_as_if_it_counted_is_refused_until_it_is_called_an_extra(
    read, tmp_path, content, name, words
):
    with pytest.raises(ro.GraphError, match=words):
        read(content)
    graph = read(content, extras=[name])
    assert graph == ro.Graph([ro.Node("a", 1, 8), ro.Node("b", 1, 8)], [("a", "b")])
    assert any(name in holder.extra for holder in (graph, *graph.nodes))
    ro.write_graph(graph, tmp_path / "saved.json")
    for again in (ro.read_graph(tmp_path / "saved.json"), ro.Graph.from_networkx(graph.to_networkx())):
        assert again == graph
        assert [x.extra for x in (again, *again.nodes)] == [x.extra for x in (graph, *graph.nodes)]


def test_an_extra_with_our_very_name_is_kept_under_another(cli, tmp_path):
    (table := tmp_path / "table.csv").write_text(f"{HEAD},output\na,1,8,,1")
    assert cli("convert", table, "--extra", "output", "--output", tmp_path / "graph.json")[0] == 0
    node = ro.read_graph(tmp_path / "graph.json").node("a")
    assert (node.output, node.extra) == (False, {"extra_output": "1"})


@pytest.mark.parametrize("at_the_top", [False, True])
def test_an_extra_of_the_graph_does_not_hide_the_nodes_attribute_of_that_name(read, at_the_top):
    remarks = {"workspace": "team", "output": "plan.json"}
    content = document({"workspace": 50, "output": True}) | (remarks if at_the_top else {"graph": remarks})
    with pytest.raises(ro.GraphError, match="extras="):
        read(content)
    node = read(content, extras=remarks).node("a")
    assert (node.workspace, node.output, node.extra) == (50, True, {})


def test_so_it_is_from_networkx():
    graph = nx.DiGraph(Fixed_RAM=9)
    graph.add_node("a", cost_cpu=1, cost_ram=8)
    with pytest.raises(ro.GraphError, match=r"'fixed_ram'.*extra_attributes"):
        ro.Graph.from_networkx(graph)
    graph.graph["extra_attributes"] = ["Fixed_RAM"]
    assert ro.Graph.from_networkx(graph).extra == {"Fixed_RAM": 9}


def chain_with(ids, name, values):
    nodes = [{"id": x, "cost_cpu": 1, "cost_ram": 8, name: v} for x, v in zip(ids, values, strict=True)]
    return {"nodes": nodes, "edges": [ids[:2], ids[1:]]}


@pytest.mark.parametrize(
    ("ids", "name", "values"),
    [
        (["a", "b", "c"], "shortcut", [None, None, "a"]),
        (["a 1", "b 1", "c 1"], "uses", ["", "a 1", "a 1, b 1"]),
        (["a", "b", "c"], "parents", [["image"], ["a"], ["a", "b"]]),
        ([0, 1, 2], "control_deps", [[], [], [0]]),
    ],
)
def test_inputs_under_another_name_are_not_lost_beside_the_edges(read, ids, name, values):
    content = chain_with(ids, name, values)
    with pytest.raises(ro.GraphError, match=f"{name}.*no edge joins"):
        read(content)
    kept = read(content, extras=[name])
    assert len(kept.edges) == 2
    exported = kept.to_networkx()
    assert ro.Graph.from_networkx(exported) == kept
    del exported.graph["extra_attributes"]
    with pytest.raises(ro.GraphError, match="no edge joins"):
        ro.Graph.from_networkx(exported)
    content["nodes"][0][name] = None
    assert (ids[0], ids[2]) in read(content, attributes={"inputs": name}).edges


@pytest.mark.parametrize(
    ("ids", "name", "values"),
    [
        (["conv", "relu", "conv2"], "type", ["conv", "relu", "conv"]),
        (["a", "b", "c"], "note", [None, None, "a large one"]),
        (["a", "b", "c"], "users", [["b"], ["c"], []]),
        (["a", "b", "c"], "parents", [[], ["a"], ["b"]]),
        *(([0, 1, 2], name, [2, None, 0]) for name in ("stride", "depth", "input_channels")),
    ],
)
def test_an_id_by_chance_or_an_edge_said_twice_is_just_an_extra(read, ids, name, values):
    graph = read(chain_with(ids, name, values))
    assert (len(graph.edges), graph.nodes[2].extra) == (2, {name: values[2]})


def test_other_attributes_are_kept_in_silence(read):
    extra = {
        "op": "conv",
        "output_shape": [1],
        "layer": 3,
        "flops": 9,
        "device": "cpu",
        "dtype": "f32",
        "parts": 1,
        "units": 128,
        "compute_unit": "NPU",
        "note": "needs 3 MB",
    }
    assert read(document(extra, description="x", batch_size=4)).node("a").extra == extra


@pytest.mark.parametrize("title", ["ResNet-50, 8-bit", "Batch size,32", "Sizes in MB, times in ms"])
def test_a_title_that_adds_nothing_is_skipped(read, title):
    graph = read(f"{title}\nid,cost (ms),size (MB),inputs,type\na,1,2,,conv\nb,1,2,a,relu")
    assert (graph.base_peak, graph.node("b").extra) == (4_000_000, {"type": "relu"})


def test_keys_in_another_case(read):
    edges = [{"Source": "a", "Target": "b"}]
    graph = read({"Graph": {"Fixed RAM": 100}, "NODES": document()["nodes"], "Edges": edges})
    assert (graph.fixed_ram, graph.edges) == (100, (("a", "b"),))


def test_inputs_add_to_the_edges_and_tell_a_number_from_its_text(read):
    nodes = [{"id": x, "cost_cpu": 1, "cost_ram": 8} for x in (1, "1", "c")]
    nodes[2]["inputs"] = [1]
    assert set(read({"nodes": nodes, "edges": [[1, "1"]]}).edges) == {(1, "1"), (1, "c")}


@pytest.mark.parametrize("is_from_a_release", [False, True])
def test_what_is_added_to_a_saved_graph_counts(read, tmp_path, is_from_a_release):
    ro.write_graph(ro.Graph([ro.Node(x, 1, 8) for x in "abc"], ["ab", "bc"]), tmp_path / "saved.json")
    content = json.loads((tmp_path / "saved.json").read_text())
    assert content["version"] == 3
    if is_from_a_release:
        del content["extra_attributes"]
    content["nodes"][2] |= {"inputs": ["a"], "Workspace (kB)": 2}
    graph = read(content)
    assert (("a", "c") in graph.edges, graph.node("c").workspace) == (True, 2000)
    content["nodes"][2]["recomputeable"] = False
    with pytest.raises(ro.GraphError, match="'recomputable'"):
        read(content)


def test_a_saved_graph_keeps_its_extras_as_they_were(read, tmp_path):
    extra = {"workspace_bytes": 50, "inputs": ["b"], "fixed_ram": 1}
    nodes = [ro.Node("a", 1, 8, extra=extra), ro.Node("b", 1, 8, workspace=3)]
    graph = ro.Graph(nodes, fixed_ram=5, extra={"Fixed_RAM": 9, "workspace": 0, "seconds_per_cost": "few"})
    ro.write_graph(graph, tmp_path / "saved.json")
    content = json.loads((tmp_path / "saved.json").read_text())
    del content["extra_attributes"]
    with pytest.warns(UserWarning, match="saved with .* as an extra") as warned:
        from_a_release = read(released := json.dumps(content | {"version": 1}) + "\n")
    assert warned[0].filename == __file__
    in_silence = read(released, extras=[*extra, *graph.extra])
    for again in (ro.read_graph(tmp_path / "saved.json"), from_a_release, in_silence):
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
        (f"{HEAD},fixed_ram\na,1,8,,5\nb,1,8,a,5\nc,1,8,b,", "only some nodes"),
        *((f"{title}\n{HEAD}\na,1,8,", "above the header") for title in ("Sizes in MB", "Tailles en Mo")),
        *((f"{title}\n{HEAD}\na,1,8,", "above the header") for title in (",ms,,", "fixed_ram,9", "z,1,8,")),
        ("id,inputs,cost,size,workspace\n0,,1,100\n1,0,2,200\n2,0,1,3,400", "Quote"),
        (f"{HEAD},note\na,1,8,\nb,1,8,a\nc,1,8,b,a", "Quote"),
        (f"{HEAD},note\n0,1,8,,x\n1,1,8,,y\n2,1,8,0,1", "Quote"),
        (f"{HEAD},parents\na,1,8,,\nb,2,8,,a\nc,1,8,,b", "no edge joins"),
        (f"{HEAD}\na,1,8,\nb,1,8,#N/A", "not a node"),
        (f"{HEAD}\n,ms,MB,\na,1,8,", "units go in the headings"),
        ('{"nodes": [],}', "trailing commas"),
        ("id;cost;size;inputs\n0;1,5;8;\n1;1;8;\n2;1;8;1,0", "one id or two"),
        ("id;cost;size;inputs\n0;1;8;\n1;1;8;0,0\n2;1;8;1,0", "one id or two"),
        ("id,cost (ms),size,inputs,seconds_per_cost\na,1,8,,1", "both 0.001 and 1"),
        (document(seconds_per_cost="1 ms"), "not a number"),
        (document() | {"Graph": {}}, "differ only in spelling"),
        (document() | {"Directed": "false"}, "undirected"),
        (graphml('<data key="FixedRAM">1</data><data key="FixedRAM">2</data>'), "twice"),
        (b"\x89HDF\r\n\x1a\n" + bytes(20), "HDF5"),
        ("HloModule jit_f, entry_computation_layout={()->f32[]}", "HLO"),
        ("module @jit_f attributes {}", "MLIR"),
        (b"PAR1" + bytes(20), "not text"),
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


def chain_of(words):
    names = words.split()
    rows = (f"{name};1;2;{source}" for source, name in zip(["", *names], names, strict=False))
    return "\r\n".join(["id;cost;size;inputs", *rows])


WESTERN = ["é", "größe", "Eingabe Faltung Größe Übergang", "entrada convolución activación tamaño pérdida"]
OTHERS = {
    "cp1251": "свёртка нормализация активация объединение полносвязный",
    "cp1250": "wejście splot łączenie gęsta wyjście",
    "cp1253": "είσοδος συνέλιξη στρώμα έξοδος",
    "shift_jis": "入力 畳み込み 正規化 出力",
}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-16-le", "utf-32", "cp1252"])
def test_unicode_and_excels_text_need_no_help(read, encoding):
    for words in WESTERN if encoding == "cp1252" else [*WESTERN, "ñ", *OTHERS.values()]:
        assert read(chain_of(words).encode(encoding)).order == tuple(words.split())


@pytest.mark.parametrize(("encoding", "words"), OTHERS.items())
def test_an_encoding_that_is_only_guessed_must_be_named(read, encoding, words):
    with pytest.raises(ro.GraphError, match=r"not certain.*encoding="):
        read(chain_of(words).encode(encoding))
    assert read(chain_of(words).encode(encoding), encoding=encoding).order == tuple(words.split())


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
