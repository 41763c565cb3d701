"""The backend for `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from remat_opt.core.result import Result
from remat_opt.frontends.planner import Planner
from remat_opt.torch.settings import Settings
from remat_opt.torch.traced.call import Call, Source
from remat_opt.torch.traced.executor import TracedExecutor
from remat_opt.torch.traced.sharing import SharedBudget


class Backend:
    """`plans` holds the latest plan of each graph that `torch.compile` has handed over."""

    def __init__(self, planner: Planner, settings: Settings) -> None:
        self._planner, self._settings = planner, settings
        self._executors: list[TracedExecutor] = []
        # A saved plan, a warm start and constraints name the operations of one graph.
        is_for_one = planner.saved is not None or planner.is_constrained or "warm_start" in planner.options
        self._shared = None if is_for_one else SharedBudget(planner, settings)

    @property
    def plans(self) -> list[Result]:
        return [executor.plan for executor in self._executors if executor.plan is not None]

    def __call__(self, graph: fx.GraphModule, example_inputs: Sequence[Any]) -> Callable[..., Any]:
        source, executor = Source(graph, example_inputs, None), TracedExecutor(self._planner, self._settings)
        self._executors.append(executor)
        has_sequel = getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False)

        def run(*args: Any) -> Any:
            call = Call(source, args, self._settings.device, None)
            if not call.is_trained:
                return graph(*args)
            if self._shared is None:
                return executor.run_graph(call)
            return self._shared.run(executor, call, has_sequel=has_sequel)

        return run
