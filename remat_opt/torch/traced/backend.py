"""The backend for `torch.compile`."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from remat_opt.core.result import Result
from remat_opt.frontends.planner import Planner
from remat_opt.torch.settings import Settings
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.executor import TracedExecutor
from remat_opt.torch.traced.recording import is_recording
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
        numbers = _unwrap_numbers(graph)
        _ = graph.code  # Dynamo writes it on first use, which tracing would take for a side effect
        executor = TracedExecutor(self._planner, self._settings, guarded=False)
        self._executors.append(executor)
        lengths, has_gradients = _lengths(graph), _returns_gradients(graph)
        has_sequel = getattr(getattr(graph, "compile_subgraph_reason", None), "graph_break", False)

        def forward(*args: Any) -> Any:
            return graph(
                *(args[lengths[i][0]].size(lengths[i][1]) if i in lengths else x for i, x in enumerate(args))
            )

        def run(*args: Any) -> Any:
            args = tuple(x.item() if i in numbers else x for i, x in enumerate(args))
            is_trained = torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in args)
            if not (is_trained and has_gradients) or is_recording():
                return graph(*args)
            rest = [None if i in lengths else x for i, x in enumerate(args)]
            if self._shared is None:
                return executor.run(graph, forward, rest, {})
            call = Call(graph, forward, rest, {}, self._settings.device)
            return self._shared.run(executor, call, has_sequel=has_sequel)

        return run


def _unwrap_numbers(graph: fx.GraphModule) -> set[int]:
    """Dynamo passes a float that may change as a tensor. The graph takes those arguments as numbers again."""
    positions = set()
    for position, node in enumerate(graph.graph.find_nodes(op="placeholder")):
        readers = list(node.users)
        if readers and all((x.op, x.target) == ("call_method", "item") for x in readers):
            positions.add(position)
            for reader in readers:
                reader.replace_all_uses_with(node)
                graph.graph.erase_node(reader)
    graph.recompile()
    return positions


def _lengths(graph: fx.GraphModule) -> dict[int, tuple[int, int]]:
    """The arguments that are the length of another, which a trace must read there to let it vary."""
    examples = [node.meta.get("example_value") for node in graph.graph.find_nodes(op="placeholder")]
    axes = {
        length.node.expr: (position, dim)
        for position, x in enumerate(examples)
        for dim, length in enumerate(x.shape if isinstance(x, torch.Tensor) else ())
        if isinstance(length, torch.SymInt)
    }
    return {
        i: axes[x.node.expr]
        for i, x in enumerate(examples)
        if isinstance(x, torch.SymInt) and x.node.expr in axes
    }


def _returns_gradients(graph: fx.GraphModule) -> bool:
    """A graph between two breaks may only look at a trained tensor, as to log its norm."""
    results = (node.meta.get("example_value") for node in graph.graph.output_node().all_input_nodes)
    return any(x is None or getattr(x, "requires_grad", False) for x in results)
