"""A journal's row is reused only where it is known to be current."""

import json
import shutil
import subprocess
import sys
from dataclasses import dataclass, fields, replace
from pathlib import Path

import numpy as np
import pytest

import remat_opt as ro
from remat_opt._support import checked
from remat_opt.baselines import Knapsack
from remat_opt.constraints import Linear, Matching, MaxReruns, PhaseBudget
from remat_opt.formulations import Checkmate, Offload, Rounding
from remat_opt.methods.search import SearchAlone
from remat_opt.methods.table import METHODS
from remat_opt.studies.sweeps import cell, journal, workers
from remat_opt.studies.sweeps.cell import Cell
from tests.support import RELEASED

CHAIN = "example:chain:4"


@pytest.fixture
def solved(monkeypatch):
    """The cells that are run, which they are in this process."""
    cells = []

    def run(work, _):
        cells.extend(work)
        yield from enumerate(map(cell.run_cell, work))

    monkeypatch.setattr(workers, "run_locally", run)
    return cells


def key(method="adaptive", solver="highs", **options):
    return Cell("graph", 4, method, solver, options).key


def test_an_old_journal_opens_loses_nothing_and_is_solved_again_once(tmp_path, solved):
    path = Path(shutil.copy(RELEASED / "journal-v1.jsonl", tmp_path))
    methods = ["adaptive", Checkmate(perturbation=0.01), Rounding(samples=5)]
    methods += [Offload(recompute=False), Knapsack(algorithm="greedy")]
    first, second = (ro.sweep(CHAIN, [4], methods, storage="nvme", seed=1, journal=path) for _ in range(2))
    assert (len(solved), list(second)) == (5, list(first))
    assert path.read_bytes().startswith((RELEASED / "journal-v1.jsonl").read_bytes())
    old = ro.read_sweep(RELEASED / "sweep-v1.json")
    assert [(x.method.partition("(")[0], x.cost) for x in first] == [(x.method, x.cost) for x in old]


@dataclass(frozen=True)
class Few(ro.constraints.Constraint):
    def judge(self, graph, replay):
        return "too many reruns" if replay.reruns.total() > MOST_RERUNS else None

    def write(self, graph, model):
        model.add(sum(map(model.reruns, graph.order)) <= MOST_RERUNS)


MOST_RERUNS = 50


def test_a_constraint_of_ones_own_is_judged_as_it_is_now(tmp_path, solved, monkeypatch):
    def status():
        return ro.sweep(CHAIN, [4], constraints=[Few()], journal=tmp_path / "journal")[0].status

    assert status() == "optimal"
    monkeypatch.setitem(globals(), "MOST_RERUNS", 1)
    assert status() == "infeasible"


def test_no_cell_with_a_users_code_has_a_key_twice():
    class Variant(Checkmate):
        pass

    class Stricter(MaxReruns):
        pass

    class Pattern(Matching):
        pass

    class Device(ro.Storage):
        pass

    for options in [
        {"method": Variant()},
        {"method": Knapsack(algorithm=lambda *_: [])},
        {"constraints": (MaxReruns(1), Stricter(1))},
        {"constraints": (Linear({Pattern(id="a"): 1}, at_most=1),)},
        {"storage": Device(read_bandwidth=1, write_bandwidth=1)},
    ]:
        assert key(**options) != key(**options)


def test_built_in_work_has_one_key_and_other_work_another():
    steps = [ro.Schedule([("compute", node)]) for node in (0, 1)]
    methods = [*METHODS.values(), Checkmate(bare=True), Rounding(bare=True), SearchAlone(paging=True)]
    methods += [Knapsack(candidates=[3]), *(Checkmate(first_solve_within=x) for x in steps)]
    rules = [MaxReruns(1, 3), MaxReruns(1, "3"), PhaseBudget("50%", 0, 1)]
    rules += [Linear({Matching(**{field: "a"}): 1}, at_most=1) for field in ("id", "kind")]
    nvme = ro.Storage.preset("nvme")
    work = [{"method": x} for x in methods] + [{"constraints": (x,)} for x in rules]
    work += [{"storage": replace(nvme, **{spec.name: 7})} for spec in fields(nvme)]
    work += [{"seed": np.int64(1)}, {"seed": 2}, {"solver": None}, {"solver": "auto"}]
    keys = [key(**options, threads=1) for options in work]
    assert keys == [key(**options, threads=None) for options in work]
    assert len(set(keys)) == len(work)


def test_another_version_of_the_solver_has_another_key(tmp_path, monkeypatch):
    before = key()
    (tmp_path / "highspy-99.dist-info").mkdir()
    (tmp_path / "highspy-99.dist-info" / "METADATA").write_text("Name: highspy\nVersion: 99\n")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(cell, "_versions", cell._versions.__wrapped__)
    assert key() != before


def test_a_changed_graph_file_or_package_is_solved_again(tmp_path, solved, monkeypatch):
    def cost(each):
        ro.write_graph(ro.Graph([ro.Node("a", each, 1)]), tmp_path / "graph.json")
        return ro.sweep(tmp_path / "graph.json", [1], ["greedy"], journal=tmp_path / "journal")[0].cost

    assert ([cost(2), cost(3), cost(2)], len(solved)) == ([2, 3, 2], 2)
    monkeypatch.setattr(journal, "source_digest", lambda: "another")
    assert (cost(2), len(solved)) == (2, 3)


def test_the_sources_digest_takes_in_every_file_wherever_it_is_installed(tmp_path):
    def digest():
        code = "from remat_opt._support.checked import source_digest; print(source_digest())"
        return subprocess.check_output([sys.executable, "-c", code], cwd=tmp_path, text=True).strip()

    copy = tmp_path / "remat_opt"
    shutil.copytree(Path(ro.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__"))
    assert digest() == checked.source_digest()
    with (copy / "formulations" / "staged" / "rows.py").open("a") as file:
        file.write("EDITED = True\n")
    assert digest() != checked.source_digest()


def test_no_damage_to_a_row_goes_unnoticed(tmp_path, solved):
    ro.sweep(CHAIN, [4], ["greedy"], journal=(path := tmp_path / "journal"))
    header, row = path.read_bytes().splitlines()
    whole = journal.Journal(path).finished
    assert len(whole) == 1
    flipped = [row[:i] + bytes([row[i] ^ 1]) + row[i + 1 :] for i in range(len(row))]
    unsigned = json.dumps({name: x for name, x in json.loads(row).items() if name != "checksum"}).encode()
    damaged = [*flipped, unsigned, row[:-1], bytes(99), b"[" * 10**5, b"7", b"\xff"]
    path.write_bytes(b"\n".join([header, *damaged]))
    assert journal.Journal(path).finished in ({}, whole)  # a float's last digit may make no difference
    path.write_bytes(b"\xef\xbb\xbf" + b"\r\n".join([header, *damaged, row, b""]))  # as an editor saves it
    assert journal.Journal(path).finished == whole


@pytest.mark.parametrize(
    ("content", "message"),
    [("mine", "not a sweep's journal"), ('{"format": "remat-opt-journal", "version": 2}', "Upgrade")],
)
def test_another_file_is_refused_and_left_as_it_is(tmp_path, content, message):
    (tmp_path / "notes").write_text(content)
    with pytest.raises(ro.FileError, match=message):
        ro.sweep(CHAIN, [4], journal=tmp_path / "notes")
    assert (tmp_path / "notes").read_text() == content
