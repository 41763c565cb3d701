import json
import math
import random
import re
import sys
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np
import pytest

import remat_opt as ro
from remat_opt._support import clock, jit
from remat_opt._support.patterns import PatternIndex
from remat_opt.constraints import (
    Constraint,
    Keep,
    Linear,
    Matching,
    MaxReruns,
    NeverPage,
    NeverRecompute,
    PhaseBudget,
    read_constraints,
)
from remat_opt.core.graph import numbered
from remat_opt.core.limits import Limits, Phase
from remat_opt.formulations import Adaptive, Checkmate, Offload
from remat_opt.methods.assistance import Assistance
from remat_opt.methods.milp import Milp
from remat_opt.methods.table import METHODS
from tests.support.checks import assert_consistent
from tests.support.graphs import altered, random_case
from tests.support.oracle import optimum, staged_optimum
from tests.support.rules import random_constraints

pytestmark = pytest.mark.usefixtures("nothing_to_borrow")

CHAIN = altered(ro.examples.chain(4), page_in_time=0.75, page_out_time=0.75)


def constrained_cases(seeds, **options):
    for seed in seeds:
        graph, budget = random_case(seed, **options)
        budget = graph.base_peak if seed % 5 == 0 else budget
        yield seed, graph, budget, *random_constraints(graph, budget, seed)


def reaches(graph, result, truth, rules):
    """No plan breaks a rule and no claim contradicts the truth. Returns whether the truth is reached."""
    assert result.schedule is None or rules.are_kept_by(graph, result.schedule)
    return assert_consistent(graph, result, truth) or truth == math.inf


@pytest.mark.parametrize(
    ("method", "seeds", "options", "shape"),
    [
        ("adaptive", range(300), {}, {}),
        ("adaptive", range(300, 380), {"reorder": True}, {"operations": (4, 6)}),
        ("adaptive-offload", range(400, 520), {"paging": True}, {"operations": (4, 6), "paging": True}),
    ],
)
def test_the_default_equals_exhaustive_search(method, seeds, options, shape):
    for seed, graph, budget, constraints, rules in constrained_cases(seeds, **shape):
        result = ro.solve(graph, budget, method, constraints=constraints, reorder="reorder" in options)
        assert reaches(graph, result, optimum(graph, budget, rules=rules, **options), rules), seed
        assert result.status in ("optimal", "infeasible"), seed


def test_the_relaxation_alone_never_contradicts_exhaustive_search():
    alone, unsettled = Assistance(greedy=False, repair=False, annealing=False, exhaustive_tensors=0), set()
    for seed, graph, budget, constraints, rules in constrained_cases(range(600, 750)):
        result = ro.solve(graph, budget, Milp(Adaptive(), assistance=alone), constraints=constraints)
        if not reaches(graph, result, optimum(graph, budget, rules=rules), rules):
            unsettled.add(seed)
    assert unsettled <= {612, 614, 618, 642, 648, 663, 678, 696, 702, 728, 733}  # known misses


@pytest.mark.parametrize(
    ("method", "seeds"), [("checkmate", range(800, 1000)), ("offload", range(1000, 1100))]
)
def test_the_full_models_equal_exhaustive_search_of_staged_schedules(method, seeds):
    paging = method == "offload"
    shape = {"operations": (4, 6), "paging": True} if paging else {}
    for seed, graph, budget, constraints, rules in constrained_cases(seeds, **shape):
        result = ro.solve(
            graph, budget, (Offload if paging else Checkmate)(bare=True), constraints=constraints
        )
        assert reaches(graph, result, staged_optimum(graph, budget, paging=paging, rules=rules), rules), seed
        assert result.status != "feasible", seed


def test_search_alone_finds_the_optimum_under_constraints():
    missed = set()
    for seed, graph, budget, constraints, rules in constrained_cases(range(1200, 1280)):
        result = ro.solve(graph, budget, "search", constraints=constraints, work_limit=0.1)
        if not reaches(graph, result, optimum(graph, budget, rules=rules), rules):
            missed.add(seed)
    assert missed <= {1258}  # known misses


def test_no_other_method_breaks_a_constraint_or_claims_too_much():
    found = set()
    for _, graph, budget, constraints, rules in constrained_cases(range(1300, 1330)):
        truth = {
            order: optimum(graph, budget, reorder=order == "any-order", rules=rules)
            for order in ("any-order", "given-order")
        }
        for method in METHODS.keys() - {"adaptive", "checkmate", "offload", "adaptive-offload", "search"}:
            result = ro.solve(graph, budget, method, constraints=constraints)
            if result.bound_class == "staged":
                assert (result.lower_bound or 0) <= staged_optimum(graph, budget, rules=rules) * (1 + 1e-12)
                assert result.schedule is None or rules.are_kept_by(graph, result.schedule)
            else:
                reaches(graph, result, truth[result.bound_class], rules)
            found |= {method} if result.schedule else set()
    assert len(found) == len(METHODS) - 5


def test_the_simulator_judges_as_the_twin_does():
    verdicts = set()
    for seed, graph, budget, constraints, rules in constrained_cases(
        range(150), operations=(4, 7), paging=True
    ):
        for method in ("adaptive-offload", "keep-last"):
            if schedule := ro.solve(graph, budget if method != "keep-last" else "900%", method).schedule:
                valid = ro.simulate(graph, schedule, constraints=constraints).valid
                assert valid == rules.are_kept_by(graph, schedule), seed
                verdicts.add(valid)
    assert verdicts == {True, False}


@pytest.mark.parametrize(
    ("constraint", "message"),
    [
        (NeverRecompute(0), "(compute 0): NeverRecompute is broken: its reruns come to 3 in all, over 0"),
        (MaxReruns(2, each=True), "(compute 0): MaxReruns is broken"),
        (Keep(1), "(free 1): Keep is broken"),
        (PhaseBudget(2, 4, 6), "(compute 5): PhaseBudget is broken: RAM reaches 3 B, over 2 B"),
        (Linear({1: 0.5, 2: 1}, at_most=1.75), "Linear is broken: its reruns come to 2 in all, over 1.75"),
    ],
)
def test_a_fault_names_its_step_and_its_constraint(constraint, message):
    assert message in ro.simulate(CHAIN, ro.solve(CHAIN, 3), constraints=[constraint]).message


@pytest.mark.parametrize(
    ("constraint", "reason"),
    [
        (Keep([0, 1, 2]), "under the constraints: operation 5 needs 3 B"),
        (PhaseBudget(2, 5, 6), "phase's budget of 2 B"),
        (MaxReruns(1), "loosen the constraints"),
    ],
)
def test_infeasibility_blames_the_constraints(constraint, reason):
    result = ro.solve(CHAIN, 4, constraints=[constraint])
    assert (result.status, result.covers.constrained) == ("infeasible", True)
    assert reason in result.message


LAYERED = ro.Graph(
    [
        ro.Node("a", 1, 1, extra={"op": "aten.convolution.default", "layer": "blocks.1.conv"}),
        ro.Node("a.1", 0, 1, produced_by="a"),
        ro.Node(7, 1, 1, extra={"op": "aten.relu.default", "layer": "blocks.10", "name": "act"}),
        ro.Node("conv_3", 1, 1),
        ro.Node("conv_3_grad", 1, 1, backward=True),
    ]
)


@pytest.mark.parametrize(
    ("pattern", "ids"),
    [
        (Matching(kind="convolution"), ["a", "a.1"]),
        (Matching(kind="conv*", backward=False), ["a", "a.1", "conv_3"]),
        (Matching(kind="aten.relu"), [7]),
        (Matching(kind="conv"), ["conv_3"]),
        (Matching(layer="blocks.1"), ["a", "a.1"]),
        (Matching(layer="blocks.*", kind="relu"), [7]),
        (Matching(id="act"), [7]),
        (Matching(id="*_grad"), ["conv_3_grad"]),
    ],
)
def test_patterns(pattern, ids):
    assert pattern.nodes(LAYERED) == ids


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: [NeverRecompute("conv3")], "Did you mean 'conv_3'"),
        (lambda: [Keep(Matching(kind="rleu"))], "picks no node"),
        (lambda: [Keep(Matching())], "picks by nothing"),
        (lambda: [MaxReruns(-1)], "whole number"),
        (lambda: [Linear({"a": -1}, at_most=1)], "weight of 'a'"),
        (lambda: [NeverPage(2.5)], "Give node ids"),
        (lambda: ["MaxReruns(2)"], "not a constraint"),
        (lambda: [MaxReruns], "not a constraint"),
    ],
)
def test_mistakes_are_named(make, message):
    with pytest.raises(ro.OptionError, match=message):
        ro.solve(LAYERED, "100%", constraints=make())


def test_a_phase_is_the_same_from_either_end():
    plan = ro.solve(CHAIN, 6)  # it holds 6 B at operation 5 alone
    for ends in (("[12]", "[45]"), ("[45]", "[12]")):
        assert not ro.simulate(CHAIN, plan, constraints=[PhaseBudget(5, *ends)]).valid


ALL_SIX = [
    NeverRecompute(0),
    NeverPage([1, Matching(id="[23]")]),
    Keep("3"),
    MaxReruns(2, [1, 2], each=True),
    PhaseBudget("90%", 0, 8),
    Linear({1: 0.5, Matching(backward=True): 2}, {0: 1}, at_most=4),
]


def test_a_plan_file_holds_its_constraints_and_check_judges_them(cli, tmp_path):
    result = ro.solve("example:chain:4", 4, constraints=ALL_SIX)
    result.save(path := tmp_path / "plan.json")
    assert (result.cost, ro.read_plan(path), read_constraints(path)) == (12, result, ALL_SIX)
    assert cli("check", "example:chain:4", path)[0] == 0
    saved, free = json.loads(path.read_text()), ro.solve("example:chain:4", 4).to_dict()
    path.write_text(json.dumps(saved | {"steps": free["steps"]}))
    status, out, _ = cli("check", "example:chain:4", path)
    assert (status, "NeverRecompute is broken" in out) == (1, True)


@pytest.mark.parametrize(
    ("command", "read", "expected"),
    [
        ("solve --budget 4", lambda out: out["cost"], 12),
        ("sweep --budgets 4", lambda out: out["rows"][0]["cost"], 12),
        ("min-memory", lambda out: out["peak_ram"], 4),
        ("max-batch --budget 12 --max-overhead 9", lambda out: out["batch_size"], 3),
    ],
)
def test_the_commands_take_a_file(command, read, expected, cli, tmp_path):
    (tmp_path / "c.json").write_text('[{"type": "Linear", "reruns": {"0": 1}, "at_most": 0}]')
    (tmp_path / "d.json").write_text('{"type": "MaxReruns", "count": 99}')
    files = [word for name in ("c.json", "d.json") for word in ("--constraints", tmp_path / name)]
    _, out, _ = cli(*command.split(), "example:chain:4", *files, "--json")
    assert read(json.loads(out)) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('[{"type": "maxreruns", "count": 2}]', "Did you mean 'MaxReruns'"),
        ('[{"type": "MaxReruns", "count": 2, "operation": 1}]', "Did you mean 'operations'"),
        ('[{"type": "Keep", "tensors": 1}, {"type": "Keep"}]', "Constraint 2: Keep has no 'tensors'"),
        ('[{"type": "Keep", "tensors": {"layers": "a"}}]', "Did you mean 'layer'"),
        ('[{"type": "PhaseBudget", "budget": "lots", "first": 0, "last": 1}]', "cannot be read"),
        ('{"MaxReruns": 2}', 'no "type"'),
        ("7", "not a list"),
    ],
)
def test_a_faulty_file_is_refused(text, message, tmp_path):
    (tmp_path / "c.json").write_text(text)
    with pytest.raises(ro.OptionError, match=message):
        read_constraints(tmp_path / "c.json")


@dataclass(frozen=True)
class JudgeOnly(Constraint):
    count: int

    def judge(self, graph, replay):
        return f"{len(replay.reruns)} operations are rerun" if len(replay.reruns) > self.count else None


@dataclass(frozen=True)
class FewRerun(JudgeOnly):
    def write(self, graph, model):
        is_rerun = {node: model.variable() for node in graph.order}
        for node in graph.order:
            model.add(model.reruns(node) <= len(graph) * is_rerun[node])
        model.add(sum(is_rerun.values()) <= self.count)


@pytest.mark.parametrize("method", ["adaptive", "checkmate"])
def test_a_constraint_of_the_users_own(method):
    graph = ro.examples.chain(8)
    assert len(ro.simulate(graph, ro.solve(graph, 5)).reruns) == 5
    assert ro.solve(graph, 5, method, constraints=[FewRerun(5), FewRerun(6)]).cost == 22
    result = ro.solve(graph, 5, method, constraints=[FewRerun(4), FewRerun(6)])
    assert (result.schedule, result.stats["none_in_class"]) == (None, True)


def test_rows_that_ask_for_more_reruns_leave_the_bound_true():
    @dataclass(frozen=True)
    class Rerun(Constraint):
        def judge(self, graph, replay):
            return None if replay.reruns[8] else "8 is not rerun"

        def write(self, graph, model):
            model.add(model.reruns(8) >= 1)

    given = list(ro.solve(CHAIN, 6).schedule)
    valid = [*given[:-2], ("free", 8), ("compute", 8)]
    assert ro.simulate(
        CHAIN,
        [step for step in valid if step != ("free", 7) and step != ("free", 0)],
        6,
        constraints=[Rerun()],
    ).valid
    for method in ("adaptive", "checkmate"):
        result = ro.solve(CHAIN, 6, method, constraints=[Rerun()], work_limit=0.2)
        assert (result.status, result.lower_bound) == ("no_solution", 9)


def test_a_method_that_cannot_honour_a_constraint_refuses_it():
    with pytest.raises(ro.OptionError, match="writes no rows"):
        ro.build_model(CHAIN, 4, constraints=[JudgeOnly(2)])
    assert ro.solve(CHAIN, 4, "search", constraints=[JudgeOnly(2)], work_limit=0.1).cost == 11
    with pytest.raises(ro.OptionError, match="cannot honour Keep"):
        ro.solve(CHAIN, 4, Checkmate(stage_rule="sinks"), reorder=True, constraints=[Keep(0)])


def test_a_judge_that_returns_a_truth_value_is_refused():
    class Vague(Constraint):
        def judge(self, graph, replay):
            return True

    with pytest.raises(ro.OptionError, match="Return None"):
        ro.solve(CHAIN, 4, "greedy", constraints=[Vague()])


def test_a_saved_plan_does_not_pass_for_keeping_a_constraint_that_is_code(cli, tmp_path):
    ro.solve(CHAIN, 4, constraints=[FewRerun(2)]).save(path := tmp_path / "plan.json")
    with pytest.raises(ro.PlanError, match="FewRerun"):
        ro.simulate(CHAIN, ro.read_plan(path))
    assert ro.simulate(CHAIN, ro.read_plan(path), constraints=[FewRerun(2)]).valid
    assert cli("explain", "example:chain:4", path)[0] == 0


def test_a_sweep_keeps_constraints_apart_in_its_journal(tmp_path):
    def cost(constraints):
        (row,) = ro.sweep(CHAIN, [4], constraints=constraints, journal=tmp_path / "journal")
        assert row.plan.constraints == tuple(constraints)
        return row.cost

    assert [cost(constraints) for constraints in ([], [NeverRecompute(0)], [FewRerun(2)], [])] == [
        11,
        12,
        11,
        11,
    ]


def test_a_warm_start_that_breaks_a_constraint_is_refused():
    with pytest.raises(ro.PlanError, match="NeverRecompute"):
        ro.solve(CHAIN, 4, constraints=[NeverRecompute(0)], warm_start=ro.solve(CHAIN, 4).schedule)


def test_of_many_constraints_the_one_broken_first_is_named():
    for seed, graph, budget, _, _ in constrained_cases(range(40), operations=(5, 8), paging=True):
        if (steps := ro.solve(graph, budget, "keep-last").schedule) is None:
            continue
        constraints = [x for i in range(4) for x in random_constraints(graph, budget, 4 * seed + i)[0]]
        alone = [ro.simulate(graph, steps, constraints=[x]) for x in constraints]
        first = min((x.bad_step for x in alone if not x.valid), default=None)
        together = ro.simulate(graph, steps, constraints=constraints)
        assert together.bad_step == first
        assert together.message in [x.message for x in alone if x.bad_step == first]


def test_the_index_finds_what_fnmatch_finds():
    rng = random.Random(0)
    texts = ["".join(rng.choices("ab_1[]!*\n", k=rng.randint(0, 7))) for _ in range(300)]
    index = PatternIndex((text, number) for number, text in enumerate(texts))
    for _ in range(600):
        wild = ["*", "?", "", "[ab]", "[!a]", "[]a]", "["]
        pattern = "".join(rng.choice(wild) if rng.random() < 0.2 else x for x in rng.choice(texts))
        expected = {i for i, text in enumerate(texts) if text == pattern or fnmatchcase(text, pattern)}
        assert index.fitting(pattern) == expected, pattern


def test_each_moment_has_the_room_of_its_tightest_phase():
    rng, graph = random.Random(0), numbered(ro.examples.chain(20))
    for count in range(60):
        phases = [Phase(rng.randint(-2, 120), *rng.choices(range(41), k=2)) for _ in range(count % 12)]
        at = rng.sample(range(70), 41)
        spans = [(room, *sorted([at[first], at[last]])) for room, first, last in phases]
        during, before = Limits(graph, phases=tuple(phases)).capacities(100, np.array(at), 70)
        assert during.tolist() == [min([100, *(x for x, a, b in spans if a <= t <= b)]) for t in range(70)]
        assert before.tolist() == [min([100, *(x for x, a, b in spans if a < t <= b)]) for t in range(70)]


MANY = {
    "weights": lambda n: [Linear({str(i): 1 for i in range(n)}, at_most=5)],
    "ids": lambda n: [kind(str(i)) for i in range(n) for kind in (NeverRecompute, NeverPage, Keep)],
    "patterns": lambda n: [MaxReruns(1, [f"op_{i}_*", f"*_{i}_out"], each=True) for i in range(n)],
    "layers": lambda n: [Keep(Matching(layer=f"blocks.{i}", kind="op*", backward=False)) for i in range(n)],
    "wide": lambda n: [x for i in range(n) for x in (MaxReruns(i), PhaseBudget(99 + i, i, "op_*"))],
}


def long_chain(count):
    labels = ({"name": f"op_{i}_out", "layer": f"blocks.{i}.mlp"} for i in range(count))
    nodes = [ro.Node(i, 1, 8, extra=extra) for i, extra in enumerate(labels)]
    return ro.Graph(nodes, [(i, i + 1) for i in range(count - 1)])


@pytest.mark.parametrize("kind", MANY)
def test_the_work_grows_with_the_constraints_plus_the_graph_and_not_their_product(kind, monkeypatch):
    def calls(count):
        def note(*_):
            nonlocal made
            made += 1

        graph, constraints, made = long_chain(count), MANY[kind](count), 0
        re.purge()
        sys.setprofile(note)
        try:
            assert ro.solve(graph, "100%", "keep-all", constraints=constraints).cost == count
        finally:
            sys.setprofile(None)
        return made

    monkeypatch.setattr(jit.kernel, "compiled", lambda *_: None)
    calls(20)  # for the imports
    assert calls(240) < 5 * calls(60)


@pytest.mark.parametrize("method", ["adaptive", "checkmate", "search", "greedy", "griewank"])
def test_a_solve_whose_time_is_up_stops_resolving_constraints(method, monkeypatch):
    constraints = [NeverRecompute(0), Keep("mistyped")]
    monkeypatch.setattr(clock, "_OVERTIME", 1e3)
    with pytest.raises(ro.OptionError, match="mistyped"):
        ro.solve(CHAIN, 4, method, constraints=constraints, time_limit=0)
    monkeypatch.setattr(clock, "_OVERTIME", 0)
    result = ro.solve(CHAIN, 4, method, constraints=constraints, time_limit=0)
    assert (result.status, result.stats["timed_out"]) == ("no_solution", True)
