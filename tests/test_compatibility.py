"""The two promises. No saved file in `released/` is ever changed, and new names go in `additions.json`."""

import importlib
import inspect
import json
import shutil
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
SURFACES = {name: json.loads((RELEASED / name).read_text()) for name in ("surface.json", "additions.json")}
NEEDS = {"remat_opt.torch": "torch", "remat_opt.tensorflow": "tensorflow"}


def parameters(function):
    """Each name, with its position if it can be passed by one."""
    found = [p for p in inspect.signature(function).parameters.values() if not p.name.startswith("_")]
    return [f"{p.name}@{i}" if p.kind is p.POSITIONAL_OR_KEYWORD else p.name for i, p in enumerate(found)]


def surface(name):
    """What a program can rely on, as {name: its parameters or members}."""
    if name == "commands":
        commands = typer.main.get_command(app).commands.items()
        return {
            name: [flag for p in command.params for flag in p.opts + p.secondary_opts]
            for name, command in commands
        }
    if name == "names":
        return {"methods": [*METHODS], "solvers": [*SOLVERS], "storage": [*PRESETS]}
    module, found = importlib.import_module(name), {}
    for public in module.__all__:
        value = getattr(module, public)
        is_call = callable(value) and not (inspect.isclass(value) and issubclass(value, Exception))
        is_made_by_users = is_call and public not in ("Model", "Replay", "PlannedModule", "PlannedFunction")
        found[public] = parameters(value) if is_made_by_users else []
        for member, item in vars(value).items() if inspect.isclass(value) else ():
            if not member.startswith("_"):
                found[f"{public}.{member}"] = parameters(item) if inspect.isfunction(item) else []
    return found


@pytest.mark.parametrize("name", SURFACES["additions.json"])
def test_the_public_surface_only_grows_and_all_of_it_is_pinned(name):
    if name in NEEDS:
        need_module(NEEDS[name])
    pinned = {}
    for file in SURFACES.values():
        for public, members in file.get(name, {}).items():
            pinned[public] = pinned.get(public, set()) | set(members)
    assert {public: set(members) for public, members in surface(name).items()} == pinned


@pytest.mark.parametrize(("plan", "version"), [("plan-v2.json", 2), ("plan-v3.json", 3)])
def test_later_versions_open_whole(tmp_path, plan, version):
    graph, saved = ro.read_graph(RELEASED / "graph-v2.json"), ro.read_plan(RELEASED / plan)
    replay = ro.simulate(graph, saved)
    assert (replay.valid, replay.cost, replay.timing) == (True, saved.cost, saved.timing)
    assert (graph.seconds_per_cost, saved.to_dict()["version"]) == (1e-3, version)
    ro.write_graph(graph, tmp_path / "graph-v2.json")
    saved.save(tmp_path / plan)
    for name in ("graph-v2.json", plan):
        old, new = (json.loads((folder / name).read_text()) for folder in (RELEASED, tmp_path))
        assert old.items() <= new.items()


def test_a_placement_keeps_the_fields_of_version_1():
    old = json.loads((RELEASED / "placement-v1.json").read_text())
    new = ro.place(RELEASED / "graph-v2.json", ro.read_plan(RELEASED / "plan-v3.json"), 1).to_dict()
    assert [new[name] for name in ("format", "version", "size")] == [
        old[x] for x in ("format", "version", "size")
    ]
    assert old.keys() <= new.keys()
    for name in ("blocks", "steps"):
        assert all(was.keys() <= now.keys() for was, now in zip(old[name], new[name], strict=True))


def test_version_1_files_open_whole(tmp_path):
    graph, plan = ro.read_graph(RELEASED / "graph-v1.json"), ro.read_plan(RELEASED / "plan-v1.json")
    replay = ro.simulate(graph, plan)
    assert (replay.valid, replay.cost, replay.peak_ram) == (True, plan.cost, plan.peak_ram)
    ro.write_graph(graph, tmp_path / "graph-v1.json")
    plan.save(tmp_path / "plan-v1.json")
    for name in ("graph-v1.json", "plan-v1.json"):
        old, new = (json.loads((folder / name).read_text()) for folder in (RELEASED, tmp_path))
        assert old.items() <= (new | {"version": 1}).items()


def test_a_version_1_journal_resumes_and_gives_the_version_1_sweep(tmp_path):
    journal = shutil.copy(RELEASED / "journal-v1.jsonl", tmp_path)
    forms = ro.formulations
    methods = ["adaptive", forms.Checkmate(perturbation=0.01), forms.Rounding(samples=5)]
    methods += [forms.Offload(recompute=False), ro.baselines.Knapsack(algorithm="greedy")]
    table = ro.sweep("example:chain:4", [4], methods, storage="nvme", seed=1, journal=journal)
    # The seconds are equal too, so none ran again.
    assert list(table) == list(ro.read_sweep(RELEASED / "sweep-v1.json"))
