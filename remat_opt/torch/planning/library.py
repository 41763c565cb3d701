"""Getting a plan for each new graph at a small share of the training time."""

import hashlib
import math
import time
from collections import deque
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

from remat_opt._support.checked import keep_newest, newest
from remat_opt._support.jit import NUMBA_BYTES, is_saving_memory, saving_memory
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.errors import NoPlanError, PlanError
from remat_opt.frontends.planner import LEAST, TIME_LIMIT, Planner
from remat_opt.io.plans import result_from_dict
from remat_opt.simulator import Replay
from remat_opt.torch.cache import cache_folder, read_cached, write_cached
from remat_opt.torch.planning.fitting import Reruns, follow, followable, reruns_in, result_of
from remat_opt.torch.planning.lowering import TURN, is_marker
from remat_opt.torch.planning.solving import log_plan, plan_graph

_SHARE_OF_TIME = 0.03  # for improving on plans that already fit
_FIRST_STEPS = 3  # the first solve of a graph takes this many steps' time
_FIRST_SECONDS = 0.5  # and at least this
_SIMILAR = 1.5  # the ratio of peaks within which a plan is tried on another graph
_ANY_GAP = 0.99  # the first plan that fits ends the solve
_TRIED = 6
_GUIDES_ADVANTAGE = 1.02  # how much more the forward pass's own plan may cost
_MOST_SOURCES, _MOST_FILES = 64, 512
_FOR_NUMBA = 0.1  # of a budget
_TIGHTENINGS = 4


class _Source(NamedTuple):
    """A plan to try on other graphs."""

    plan: Result
    reruns: Reruns
    activations: int


class PlanLibrary:
    """Every plan that it returns has been replayed on its graph, and is one that the tape can follow."""

    def __init__(self, planner: Planner) -> None:
        self._planner = planner
        self._sources: deque[_Source] = deque(maxlen=_MOST_SOURCES)
        self._loaded: set[str] = set()
        self._started: float | None = None
        self._spent = 0.0

    def choose(
        self, graph: Graph, budget: int | str, device: torch.device, guide: Result | None, persists: bool
    ) -> Result:
        """`guide` is the plan that the forward pass followed; another must rebuild what it dropped.

        Unless it `persists`, it soon gives up on a hard budget.
        """
        with _sparing_the_process(budget, device):
            return self._choose(graph, budget, device, guide, persists)

    def _choose(
        self, graph: Graph, budget: int | str, device: torch.device, guide: Result | None, persists: bool
    ) -> Result:
        if self._planner.saved is not None:
            return self._saved(graph, int(budget), device)
        if isinstance(budget, int) and graph.base_peak <= budget and "method" not in self._planner.options:
            return self._solve(graph, budget, device)
        self._load(graph, device)
        plan = self._borrowed(graph, budget, guide)
        if plan is not None:
            log_plan(plan, "Reused a plan for")
            self._started = self._started or time.monotonic()
            return plan
        if not persists:
            return self._solve_quickly(graph, budget, device, time_limit=_FIRST_SECONDS / 2)
        if self._started is None or self._can_afford(self._next_limit(graph, None)):
            return self._solve_with_care(graph, budget, device, None)
        return self._solve_quickly(graph, budget, device)

    def _solve_quickly(self, graph: Graph, budget: int | str, device: torch.device, **limits: Any) -> Result:
        limits |= {"time_limit": _FIRST_SECONDS} if budget == LEAST else {"gap": _ANY_GAP}
        return self._keep(graph, device, self._solve(graph, budget, device, **limits))

    @property
    def has_time(self) -> bool:
        return self._can_afford(_FIRST_SECONDS)

    def improve(self, graph: Graph, plan: Result, device: torch.device) -> Result | None:
        """A plan that is in use again gets more of the solver's time, as training earns it."""
        is_final = (
            plan.status == "optimal" or self._planner.saved is not None or self._planner.budget == LEAST
        )
        tried = plan.stats.get("time_limit", 0)
        if is_final or tried >= TIME_LIMIT or not self._can_afford(self._next_limit(graph, plan)):
            return None
        assert plan.budget is not None
        with _sparing_the_process(plan.budget, device):
            return self._solve_with_care(graph, plan.budget, device, plan)

    def _can_afford(self, seconds: float) -> bool:
        earned = 0 if self._started is None else _SHARE_OF_TIME * (time.monotonic() - self._started)
        return self._spent + seconds <= _FIRST_SECONDS + earned

    def _next_limit(self, graph: Graph, plan: Result | None) -> float:
        tried = 0 if plan is None else plan.stats.get("time_limit", 0)
        return min(TIME_LIMIT, max(_FIRST_SECONDS, _FIRST_STEPS * graph.base_cost, 4 * tried))

    def _solve_with_care(
        self, graph: Graph, budget: int | str, device: torch.device, old: Result | None
    ) -> Result:
        options, started = self._planner.options, time.monotonic()
        is_users = "time_limit" in options or "work_limit" in options or "method" in options
        takes_all = is_users or (budget == LEAST and self._started is None)
        limit = TIME_LIMIT if takes_all else self._next_limit(graph, old)
        warm = {} if old is None or "method" in options else {"warm_start": old.schedule}
        try:
            with saving_memory(False) if "method" in options else nullcontext():
                plan = self._solve(graph, budget, device, time_limit=limit, **warm)
        except NoPlanError:
            if old is None and (is_users or (limit == TIME_LIMIT and not is_saving_memory())):
                raise
            with saving_memory(False):  # a hard budget needs the local search
                plan = old or self._solve(graph, budget, device)
        if old is not None and (old.cost or 0) < (plan.cost or 0):
            plan = old
        if self._started is None:
            self._started = time.monotonic()
        else:
            self._spent += time.monotonic() - started
        return self._keep(graph, device, replace(plan, stats={**plan.stats, "time_limit": limit}))

    def _solve(self, graph: Graph, budget: int | str, device: torch.device, **limits: Any) -> Result:
        """Where the tape cannot follow the solver's plan within the budget, ask for a tighter one."""
        solve = partial(plan_graph, graph=graph, device=device, resident=0)
        first = plan = solve(replace(self._planner, budget=budget, saved=None), **limits)
        limits.pop("warm_start", None)
        for _ in range(_TIGHTENINGS):
            assert first.budget is not None
            assert plan.budget is not None
            judged = followable(graph, plan, first.budget)
            if judged.valid:
                return result_of(judged, first, keeps_bound=True)
            if budget == LEAST:
                return result_of(followable(graph, plan, judged.peak_ram), first, keeps_bound=False)
            tighter = plan.budget - max(1, judged.peak_ram - first.budget)
            plan = solve(replace(self._planner, budget=tighter, saved=None), **limits)
        raise NoPlanError(
            "No plan was found that leaves the model's variables and gradients in RAM. Raise the budget."
        )

    def _saved(self, graph: Graph, budget: int, device: torch.device) -> Result:
        """Measured sizes differ between machines, so any plan for these operations is replayed anew.

        Earlier releases named a call's operators one by one. Their plans are known by the backward pass, and
        are solved again within their budget if the reruns that they share with this graph do not fit.
        """
        plan = self._planner.saved
        assert plan is not None
        names = list(dict.fromkeys(node for action, node in plan.schedule or () if action == "compute"))
        is_same = _operations(names) == _operations(graph.order)
        if not is_same and _backward(names) != _backward(graph.order):
            raise PlanError(
                f"The plan was made for another graph ({plan.graph_name or 'unnamed'}), or the model has "
                "taken another path. Plan again with a budget."
            )
        judged = followable(graph, plan, budget)
        if not judged.valid and not is_same:
            return self._solve(graph, budget, device, time_limit=_FIRST_SECONDS * 4)
        if not judged.valid:
            raise PlanError(f"The saved plan is not valid here. {judged.message} Plan again with a budget.")
        plan = _as_result(judged, plan)
        log_plan(plan, "Checked the saved plan of")
        return plan

    def _borrowed(self, graph: Graph, budget: int | str, guide: Result | None) -> Result | None:
        """The best plan of a similar graph that fits this one."""
        size = _activations(graph)
        distances = ((abs(math.log(x.activations / size)), -i, x) for i, x in enumerate(self._sources))
        near = [x for distance, _, x in sorted(distances)[:_TRIED] if distance <= math.log(_SIMILAR)]
        limit = budget if isinstance(budget, int) else graph.base_peak
        tried = [(follow(graph, limit, x.plan._rules, x.reruns), x.plan) for x in near]
        fitting = [(judged, plan) for judged, plan in tried if judged.valid]
        if guide is not None and guide.schedule is not None and budget != LEAST:
            judged = follow(graph, limit, guide._rules, reruns_in(guide.schedule))
            least = min((x.cost for x, _ in fitting), default=0)
            if judged.valid and judged.cost <= _GUIDES_ADVANTAGE * least:
                fitting = [(judged, guide)]
        if not fitting:
            return None
        judged, plan = min(fitting, key=lambda pair: (pair[0].peak_ram * (budget == LEAST), pair[0].cost))
        if budget == LEAST:
            share = (plan.peak_ram or 0) - plan.stats["fixed_ram"], plan.stats["activations"]
            if (judged.peak_ram - graph.fixed_ram) / size > 1.1 * share[0] / share[1]:
                return None
            judged = follow(graph, judged.peak_ram, plan._rules, reruns_in(judged.schedule))
        return _as_result(judged, plan)

    def _keep(self, graph: Graph, device: torch.device, plan: Result) -> Result:
        sizes = {"activations": _activations(graph), "fixed_ram": graph.fixed_ram}
        plan = replace(plan, stats={**plan.stats, **sizes})
        self._add(plan)
        if "time_limit" in plan.stats:  # a quick plan is found again sooner than it is read
            name = f"{self._kind(graph, device)}-{graph.fingerprint}-{plan.budget}.json"
            write_cached(_folder() / name, plan.to_dict())
            keep_newest(_folder(), "*.json", _MOST_FILES)
        return plan

    def _add(self, plan: Result) -> None:
        assert plan.schedule is not None
        self._sources.append(_Source(plan, reruns_in(plan.schedule), max(1, int(plan.stats["activations"]))))

    def _load(self, graph: Graph, device: torch.device) -> None:
        """Take up the plans that other processes made for these operations."""
        kind = self._kind(graph, device)
        if kind not in self._loaded:
            self._loaded.add(kind)
            measured = self._planner.measured(device)
            for path in reversed(newest(_folder(), f"{kind}-*.json")[: _MOST_SOURCES // 2]):
                if (record := read_cached(path)) is not None:
                    plan = result_from_dict(record)
                    if measured is not None:  # its proof was for another measurement
                        plan = replace(plan, storage=measured, fingerprint=None)
                    self._add(plan)

    def _kind(self, graph: Graph, device: torch.device) -> str:
        planner = self._planner
        options = sorted((name, repr(value)) for name, value in planner.options.items() if name != "progress")
        if (measured := planner.measured(device)) is not None:  # no two measurements are quite the same
            speeds = [round(math.log2(x)) for x in (measured.read_bandwidth, measured.write_bandwidth)]
            options.append((device.type, repr(speeds)))
        kind = planner.budget, options, _operations(graph.order)
        return hashlib.sha256(repr(kind).encode()).hexdigest()[:24]


def _sparing_the_process(budget: int | str, device: torch.device) -> AbstractContextManager[None]:
    """On the CPU, the solver's own memory is of the kind that is short."""
    return saving_memory(
        device.type == "cpu" and isinstance(budget, int) and _FOR_NUMBA * budget < NUMBA_BYTES
    )


def _as_result(judged: Replay, plan: Result) -> Result:
    problem = judged._problem
    ours = problem.graph.fingerprint, problem.budget, problem.base_cost, judged.cost
    theirs = plan.fingerprint, plan.budget, plan.base_cost, plan.cost
    return result_of(judged, plan, keeps_bound=ours == theirs)


def _operations(names: Iterable[object]) -> list[object]:
    return [name for name in names if not is_marker(name)]


def _backward(names: Sequence[object]) -> set[object]:
    return set(names[names.index(TURN) :]) - set(names[: names.index(TURN)])


def _activations(graph: Graph) -> int:
    return max(1, graph.base_peak - graph.fixed_ram)


def _folder() -> Path:
    return cache_folder() / "plans"
