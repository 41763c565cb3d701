"""Running any method in an order other than the given one."""

from dataclasses import replace

from remat_opt.engine.method import Method
from remat_opt.engine.progress import Progress
from remat_opt.engine.session import Session
from remat_opt.heuristics.orders import list_order


class InListOrder(Method):
    """Solves with list order as the given order. For the user's own graph, its plans are reorderings."""

    reorders = True

    def __init__(self, method: Method, *, reorder: bool) -> None:
        """`reorder` lets the method leave list order too."""
        self.method, self.reorder = method, reorder
        self.pages, self.recomputes, self.takes_storage = (
            method.pages,
            method.recomputes,
            method.takes_storage,
        )
        self.uses_solver, self.alternative = method.uses_solver, None

    @property
    def name(self) -> str:
        return self.method.name

    def prepare(self, session: Session) -> None:
        self.method.prepare(session)

    def run(self, session: Session) -> None:
        problem, graph = session.problem, session.problem.graph
        moved = replace(
            problem,
            graph=graph.with_order([graph.order[v] for v in list_order(problem)]),
            rules=replace(problem.rules, reorder=self.reorder),
        )

        def pass_on(_: Progress) -> None:
            if inner.customised:
                session.customise()
            if (best := inner.incumbent.best) is not None:
                session.offer(best.schedule, inner.incumbent.found_by or self.name)

        inner = Session(moved, self.method, replace(session.settings, progress=pass_on), session.clock)
        result = inner.run()
        session.solver, session.stats = result.solver, inner.stats
        if result.schedule is None:
            session.notes.append(f"With list order as the given order: {result.message}")
        else:
            session.notes += inner.notes
