"""One solve, from its checks to its result."""

import math
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from typing import Any

from remat_opt._support import jit
from remat_opt._support.clock import Clock, OutOfTime, enforcing
from remat_opt.core.bound import ANY_ORDER, GIVEN_ORDER, Bound, ScheduleClass, is_proven
from remat_opt.core.problem import Problem
from remat_opt.core.result import PLAN_FIELDS, Result
from remat_opt.core.schedule import Schedule, as_schedule
from remat_opt.encodings.classes import class_of
from remat_opt.encodings.runs import tidy
from remat_opt.engine.counting import prove_by_counting
from remat_opt.engine.incumbent import Incumbent
from remat_opt.engine.method import Method
from remat_opt.engine.progress import Progress, Reporter
from remat_opt.engine.settings import Settings
from remat_opt.engine.verdict import decide
from remat_opt.errors import OptionError, PlanError, ProofWarning
from remat_opt.simulator import Replay, replay

_JOIN_SECONDS = 0.3  # a thread that is still loading Numba after this ends by itself, and is not heard


class Session:
    """Owns the clock, the best plan and the verdict. A method may call it from several threads.

    `target` is the class of schedules that the result speaks of. The clock stops once the best plan
    is within the gap of a bound on that class.
    """

    def __init__(self, problem: Problem, method: Method, settings: Settings, clock: Clock) -> None:
        require_suitable(problem, method)
        problem = problem.for_method(pages=method.pages)
        self.problem = problem.reordered() if method.reorders else problem
        self.method, self.settings, self.clock = method, settings, clock
        self.target = ScheduleClass(
            order=ANY_ORDER if self.problem.rules.reorder else method.bound_class or GIVEN_ORDER,
            paging=method.pages,
            reruns=method.recomputes,
            constrained=bool(problem.rules.constraints),
        )
        self.incumbent = Incumbent(self.problem)
        self.warm_start: Schedule | None = None
        # What the method adds to the result.
        self.solver: str | None = None
        self.stats: dict[str, Any] = {}
        self.notes: list[str] = []
        self.solvers_verdict = ""  # of its latest call, if that neither solved the model nor met a limit
        self.states_bound = method.bound_class is not None
        self.customised = False  # the user's own rows restrict the model, and the simulator cannot see them
        # Set where only the method can tell whether a schedule is allowed. It may return an equivalent one.
        self.screen: Callable[[Schedule], Schedule | None] | None = None
        self._reporter = Reporter(settings.progress)
        self._reported = (math.inf, self.lower_bound)
        self._lock = threading.Lock()
        self._over = False

    def run(self) -> Result:
        """Let the method work, and say what has been found and proven."""
        self.method.prepare(self)
        self.warm_start = self._read_warm_start()
        try:
            with self.clock.catching_interrupts(), suppress(OutOfTime), enforcing(self.clock):
                if (proof := prove_by_counting(self.problem.as_posed(), self.target)) is not None:
                    self.prove(proof)
                else:
                    self.method.run(self)
        finally:
            with self._lock:
                self._over = True
            self._reporter.finish()
            if self.clock.interrupted:
                jit.stop_compiling()
        for contradiction in self.incumbent.contradictions:
            warnings.warn(contradiction, ProofWarning, stacklevel=4)
        return self._result()

    @property
    def bound(self) -> Bound:
        """The highest bound on `target`."""
        return self.incumbent.bound_on(self.target)

    @property
    def lower_bound(self) -> float:
        """That bound's value, but no more than the cost of the best plan, which may lie outside the class."""
        value, best = self.bound.value, self.incumbent.best
        if best is None:
            return value
        return self.problem.base_cost if value == math.inf else min(value, best.cost)

    @property
    def is_settled(self) -> bool:
        """Whether the best plan is proven optimal, or it is proven that there is none."""
        best, bound = self.incumbent.best, self.lower_bound
        return bound == math.inf if best is None else is_proven(best.cost, bound, self.settings.wanted_gap)

    def has_nothing_better(self, schedules: ScheduleClass) -> bool:
        """Whether it is proven that none of these schedules beats the best plan by more than the gap."""
        best, bound = self.incumbent.best, self.incumbent.bound_on(schedules).value
        return bound == math.inf or (
            best is not None and is_proven(best.cost, bound, self.settings.wanted_gap)
        )

    def customise(self) -> None:
        """From now on, claims hold only under the user's changes to the model."""
        self.customised, self.target = True, replace(self.target, constrained=True)

    def offer(self, steps: Iterable[Sequence[Any]] | None, found_by: str) -> None:
        """Replay a schedule, and keep it if it is the best so far."""
        schedule = None if steps is None else as_schedule(steps)
        if schedule is not None and self.screen is not None:
            schedule = self.screen(schedule)
        if schedule is not None:
            self.enter(replay(self.problem, schedule), found_by)

    def enter(self, judged: Replay, found_by: str, *, wins_ties: bool = False) -> None:
        """Like `offer`, for a schedule that has been replayed and needs no screening."""
        with self._updating() as is_open:
            if is_open:
                self.incumbent.add_plan(judged, found_by, wins_ties=wins_ties)

    def prove(self, bound: Bound) -> None:
        with self._updating() as is_open:
            if is_open:
                self.incumbent.add_bound(bound)

    @contextmanager
    def running_beside(self, tasks: Sequence[Callable[[], object]], delay: float = 0.0) -> Iterator[None]:
        """Run each task in a thread, from `delay` seconds into the block. The block's end stops the clock."""
        failures: list[BaseException] = []
        ended = threading.Event()

        def work(task: Callable[[], object]) -> None:
            try:
                if not ended.wait(delay):
                    task()
            except BaseException as error:  # such as one from the user's progress callback
                failures.append(error)
                self.clock.settle()

        threads = [threading.Thread(target=work, args=(task,), name="remat-opt-helper") for task in tasks]
        for thread in threads:
            thread.start()
        try:
            yield
        finally:
            ended.set()
            self.clock.settle()
            for thread in threads:
                thread.join(_JOIN_SECONDS)
        if failures:
            raise failures[0]

    @contextmanager
    def _updating(self) -> Iterator[bool]:
        """Yields whether the solve still takes news. Afterwards, and outside the lock, the user is told."""
        with self._lock:
            yield not self._over
            if self._over:
                return
            state = (self.incumbent.cost, self.lower_bound)
            if self.is_settled or (self.settings.first_plan_only and self.incumbent.best is not None):
                self.clock.settle()
            if state != self._reported:
                self._reported = state
                cost, bound = (None if value == math.inf else value for value in state)
                self._reporter.post(Progress(cost, bound, self.clock.elapsed))
        with enforcing(None):  # the callback may use the package too
            self._reporter.deliver()

    def _read_warm_start(self) -> Schedule | None:
        if self.settings.warm_start is None:
            return None
        schedule = as_schedule(self.settings.warm_start)
        judged = replay(self.problem, schedule)
        if not judged.valid:
            raise PlanError(
                f"The warm start is not valid here. {judged.message} Give one that fits, or none."
            )
        tidied = tidy(self.problem, schedule)
        if self.problem.rules.channels is None or replay(self.problem, tidied)._rank <= judged._rank:
            schedule = tidied
        if not replace(self.target, order=ANY_ORDER).includes(class_of(self.problem, schedule)):
            raise PlanError(
                "The warm start pages or recomputes, and this method does not. Give one that does not."
            )
        return schedule

    def _result(self) -> Result:
        problem, incumbent = self.problem, self.incumbent
        status, message = decide(
            incumbent,
            self.target,
            settled=self.is_settled,
            customised=self.customised,
            timed_out=self.clock.ran_out,
        )
        if self.solvers_verdict and status == "no_solution" and not self.is_settled:
            message = ""  # its remedies would be guesses
        verdict = self.solvers_verdict * (status != "optimal")
        notes = [message, verdict, *self.notes, *incumbent.contradictions]
        is_explained = self.is_settled or self.customised or verdict
        if status == "no_solution" and self.method.alternative and not is_explained:
            notes.append(f"Or try the method {self.method.alternative!r}, which takes any size.")
        if self.clock.interrupted and status in ("feasible", "no_solution"):
            notes.insert(0, "Interrupted.")
        stats = dict(self.stats)
        if self.lower_bound == math.inf:
            stats["none_in_class"] = True
        if self.clock.ran_out and not self.is_settled:
            stats["timed_out"] = True
        if incumbent.contradictions:
            stats["contradictions"] = len(incumbent.contradictions)
        worth_stating = self.states_bound or status == "optimal" or problem.rules.reorder
        has_bound = worth_stating and math.isfinite(self.lower_bound)
        return Result(
            status=status,
            budget=problem.budget,
            lower_bound=problem.as_cost(self.lower_bound) if has_bound else None,
            covers=self._covered(),
            **vars(problem.rules),
            base_cost=problem.base_cost,
            **{name: getattr(incumbent.best, name) for name in PLAN_FIELDS if incumbent.best is not None},
            message=" ".join(filter(None, notes)),
            method=self.method.name,
            solver=self.solver,
            found_by=incumbent.found_by,
            bound_by=self.bound.source if has_bound or self.lower_bound == math.inf else None,
            seconds=self.clock.elapsed,
            interrupted=self.clock.interrupted,
            graph_name=problem.graph.name,
            fingerprint=problem.graph.fingerprint,
            stats=stats,
        )

    def _covered(self) -> ScheduleClass:
        """The target, widened where counting or the base cost has settled the matter for more than it."""
        return replace(self.bound.covers, order=self.target.order) if self.is_settled else self.target


def require_suitable(problem: Problem, method: Method) -> None:
    if problem.graph.stored and (method.reorders or problem.rules.reorder):
        raise OptionError(
            "A graph with stored tensors is planned in its given order only. Leave out reorder, "
            "order='list' and 'list-order', or give the graph the order that you want (with_order)."
        )
    if problem.rules.offloads and not method.takes_storage:
        unused = "channels" if problem.rules.storage is None else "a storage"
        raise OptionError(
            f"{method.name!r} does not page, so it has no use for {unused}. Use an offload form."
        )
