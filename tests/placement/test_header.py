"""The C header, compiled by the system's compilers and run."""

import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import remat_opt as ro
from remat_opt.placement.c_text import identifiers
from tests.support import SUPPORT
from tests.support.arena import random_plan
from tests.support.compiling import LANGUAGES, compile_and_run
from tests.support.graphs import random_graph, small
from tests.support.twin import Plain

FIRMWARE = (SUPPORT / "firmware.c").read_text()


@pytest.fixture(params=LANGUAGES)
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda source: compile_and_run(source, request.param)


def run_firmware(run, graph, placement):
    columns = {"SIZES": "cost_ram", "WORKSPACES": "workspace", "IS_OUTPUT": "output"}
    with open("graph.h", "w") as file:
        for name, key in columns.items():
            values = ", ".join(str(int(getattr(node, key))) for node in graph.nodes)
            print(f"static const size_t {name}[] = {{{values}}};", file=file)
    placement.save("plan.h")
    return run(FIRMWARE)


def expected_trace(graph, schedule):
    plain, number = Plain(graph), {node.id: index for index, node in enumerate(graph.nodes)}
    for action, node in schedule:
        words = [action, str(number[node])]
        for mark, tensors in (("<", plain.reads), (">", plain.makes)) if action == "compute" else ():
            words += [f"{mark}{index}" for index in sorted(map(number.get, tensors[node]))]
        yield " ".join(words)


def busy_graph(seed):
    rng, graph = random.Random(seed), random_graph(seed, operations=(60, 60))
    nodes = [
        replace(node, cost_ram=rng.choice([0, 3, 64, rng.randint(1, 500)]), workspace=node.workspace % 97)
        for node in graph.nodes
    ]
    return ro.Graph(nodes, graph.edges)


@pytest.mark.parametrize(("seed", "alignment"), [(1, 1), (2, 16), (3, 64)])
def test_no_live_tensor_is_overwritten(run, seed, alignment):
    graph = busy_graph(seed)
    placement = ro.place(graph, random_plan(graph, seed), alignment, time_limit=0.4)
    assert {block["kind"] for block in placement.to_dict()["blocks"]} >= {"workspace", "second copy"}
    assert placement.storage_size
    done = run_firmware(run, graph, placement)
    assert (done.returncode, done.stderr) == (0, "")
    assert done.stdout.splitlines() == list(expected_trace(graph, placement.plan.schedule))


def test_a_solved_network_runs(run):
    graph = ro.examples.edge_vgg()
    placement = ro.place(graph, ro.solve(graph, "70%", "adaptive-offload", objective="energy", gap=0.001))
    assert placement.storage_size
    done = run_firmware(run, graph, placement)
    assert (done.returncode, done.stderr) == (0, "")


def test_the_firmware_notices_an_overlap(run):
    graph = small({"a": 8, "b": 8}, {"b": "a"})
    placement = ro.place(graph, ro.solve(graph, 16), 1)
    placement._layout.offsets[:] = [0, 7]
    assert run_firmware(run, graph, placement).stderr == "a live tensor was overwritten"


def test_names_stay_text(run):
    names = [
        '"); abort(); ("',
        "*/ x /*",
        "// x\\",
        "??/",
        "what??!",
        "a\nb\r#error",
        "größe",
        "注意1",
        "\t7",
    ]
    names += ["a.b", "a-b", "a_b", "a_b_9", "1", 1, "", "int", "__x", "$p", "%s", "é" * 3000, "x" * 4095]
    graph = ro.Graph([ro.Node(name, 1, 4) for name in names], name="*/ ??/\n")
    ro.place(graph, ro.solve(graph, 64)).save("plan.h")
    assert Path("plan.h").read_bytes().isascii()
    done = run(
        '#include <stdio.h>\n#include "plan.h"\nint main(void) {\n'
        "for (unsigned i = 0; i < REMAT_TENSOR_COUNT; i++) {\n"
        '  for (const char *c = remat_names[i]; *c; c++) printf("%02x", (unsigned char)*c);\n'
        '  puts(""); }\nreturn REMAT_ID_a_b; }\n'
    )
    assert [bytes.fromhex(line).decode() for line in done.stdout.splitlines()] == list(map(str, names))
    assert done.returncode == names.index("a_b")


def test_two_plans_and_offsets_over_32_bits_in_one_program(run):
    graph = small({"a": 2**33, "b": 2**33}, {"b": "a"})
    ro.place(graph, ro.solve(graph, "100%")).save("large.h", prefix="Large")
    ro.place("example:chain:2", ro.solve("example:chain:2", 9), 1).save("small.h")
    done = run(
        '#include "large.h"\n#include "small.h"\nint main(void) {\n'
        "return large_operands[1].offset + large_operands[2].offset != LARGE_ARENA_SIZE / 2\n"
        "  || sizeof(large_bytes) != 8 || sizeof(remat_bytes) != 4; }\n"
    )
    assert done.returncode == 0


@given(st.lists(st.text("a_.0123é", max_size=4), max_size=12))
def test_identifiers_are_distinct_and_valid(names):
    words = identifiers(names)
    assert len(set(words)) == len(names)
    assert all(re.fullmatch("[A-Za-z0-9]+(_[A-Za-z0-9]+)*", word) for word in words)
