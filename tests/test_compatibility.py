"""The two promises. No saved file in `released/` is ever changed, but `surface.json` follows the manual."""

import importlib
import inspect
import json
from functools import reduce
from itertools import takewhile
from pathlib import Path

import pytest
import typer

import remat_opt as ro
from remat_opt.cli import app
from remat_opt.core.storage import PRESETS
from remat_opt.methods.table import METHODS
from remat_opt.solvers import SOLVERS
from tests.support.checks import need_module

RELEASED = Path(__file__).parent / "released"
SURFACE = {
    kind: {name: words.split() for name, words in entries.items()}
    for kind, entries in json.loads((RELEASED / "surface.json").read_text()).items()
}


def resolved(name):
    for extra in {"torch", "tensorflow"} & set(name.split(".")):
        need_module(extra)
        importlib.import_module(f"remat_opt.{extra}")
    return reduce(getattr, name.split(".")[1:], ro)


@pytest.mark.parametrize("name", SURFACE["members"])
def test_documented_members_stay(name):
    owner = resolved(name)
    assert set(SURFACE["members"][name]) <= {*dir(owner), *getattr(owner, "__annotations__", ())}


def test_every_public_name_is_pinned():
    assert set(ro.__all__) == set(SURFACE["members"]["remat_opt"])


@pytest.mark.parametrize("name", SURFACE["parameters"])
def test_documented_calls_stay(name):
    """Parameters before a `*` keep their places too."""
    pinned, found = SURFACE["parameters"][name], inspect.signature(resolved(name)).parameters
    positional = [x.name for x in found.values() if x.kind is x.POSITIONAL_OR_KEYWORD]
    placed = list(takewhile(lambda word: word != "*", pinned))
    assert positional[: len(placed)] == placed
    assert set(pinned) <= {*found, "*"}


def test_flags_and_the_names_of_choices_stay():
    commands = typer.main.get_command(app).commands
    for name, flags in SURFACE["flags"].items():
        assert set(flags) <= {flag for x in commands[name].params for flag in x.opts + x.secondary_opts}, name
    for kind, known in {"methods": METHODS, "solvers": SOLVERS, "storage": PRESETS}.items():
        assert set(SURFACE["names"][kind]) <= set(known)


@pytest.mark.parametrize(
    ("graph_file", "plan_file"),
    [
        ("graph-v1.json", "plan-v1.json"),
        ("graph-v2.json", "plan-v2.json"),
        ("graph-v2.json", "plan-v3.json"),
        ("graph-v3.json", "plan-v4.json"),
    ],
)
def test_graphs_and_plans_open_whole(tmp_path, graph_file, plan_file):
    graph, plan = ro.read_graph(RELEASED / graph_file), ro.read_plan(RELEASED / plan_file)
    replay = ro.simulate(graph, plan)
    assert (replay.valid, replay.cost, replay.peak_ram) == (True, plan.cost, plan.peak_ram)
    assert plan.timing in (None, replay.timing)
    ro.write_graph(graph, tmp_path / graph_file)
    plan.save(tmp_path / plan_file)
    for name in (graph_file, plan_file):
        old, new = (json.loads((folder / name).read_text()) for folder in (RELEASED, tmp_path))
        assert old.items() <= (new | {"version": old["version"]}).items()


def test_a_version_1_plan_keeps_its_idealised_transfers_and_the_order_of_its_bound():
    plan = ro.read_plan(RELEASED / "plan-v1.json")
    assert (plan.objective, plan.overlap, plan.channels) == ("energy", True, None)
    assert (plan.covers, plan.bound_class) == (None, "given-order")


@pytest.mark.parametrize(
    ("version", "graph", "plan"), [(1, "graph-v2", "plan-v3"), (2, "graph-v3", "plan-v4")]
)
def test_a_placement_keeps_the_fields_of_its_version(version, graph, plan):
    old = json.loads((RELEASED / f"placement-v{version}.json").read_text())
    new = ro.place(RELEASED / f"{graph}.json", ro.read_plan(RELEASED / f"{plan}.json"), 1).to_dict()
    assert [new[name] for name in ("format", "version", "size")] == [
        old[x] for x in ("format", "version", "size")
    ]
    assert old.keys() <= new.keys()
    for name in ("blocks", "steps"):
        assert all(was.keys() <= now.keys() for was, now in zip(old[name], new[name], strict=True))
