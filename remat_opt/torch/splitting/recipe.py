"""What is done to each chunk of a region's rows, as a graph that holds no tensors."""

import hashlib
import math
from collections.abc import Collection, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import fx

from remat_opt.torch.conditions import neutral
from remat_opt.torch.fusing import IS_SMALL, fused
from remat_opt.torch.private.operators import CAST, LOG_SOFTMAX
from remat_opt.torch.splitting import kernels
from remat_opt.torch.splitting.terms import Symbol, Term, aten, matrices_of, rows_of, upstream
from remat_opt.torch.tensors import flat

# How a chunk takes an operand: some of its rows, or all of it. A product's weight has a dtype in their place.
ROWS, SHARED = "rows", "shared"

_SUM_BYTES = 4  # of an element of a gradient that is summed over chunks
_MARKED_ROWS = 1009  # a number of rows that tells a chunk's tensors from the weights
_SCALINGS = (aten.sum.dim_IntList, aten.div.Tensor, aten.mul.Tensor, CAST)


class Recipe:
    """Its graph takes the operands, the floats, which may change at each step, and `is_read`."""

    def __init__(self, key: str, graph: fx.Graph, region: "Region", *, fuses: bool) -> None:
        self.key, self.roles, self.plain = key, region.roles, fx.GraphModule({}, graph)
        self.is_summed, self._fuses = [x.summed is not None for x in region.results], fuses
        self._is_on_cpu = region.is_on_cpu
        paths = ({*upstream([x.term], lambda y: y.sources * y.requires_grad)} for x in region.results)
        # By result: the operands that its gradient reaches. Any other's must stay None, as in eager.
        self.reached = [{i for i, x in enumerate(region.operands) if x in path} for path in paths]
        self.saved_row_bytes, self.ignored = self._saved_row_bytes(region), _ignored(graph)

    @cached_property
    def module(self) -> fx.GraphModule:
        """On the CPU, Inductor's `log_softmax` is slower than one in place."""
        is_in_place = self._is_on_cpu or not self._fuses
        module = _with_log_softmax_in_place(self.plain, self._fuses) if is_in_place else self.plain
        return fused(module) if self._fuses else module

    def _saved_row_bytes(self, region: "Region") -> int:
        """What eager's autograd would save for each row, apart from the operands."""
        saved: list[torch.Tensor] = []
        hooks = torch.autograd.graph.saved_tensors_hooks(saved.append, id)
        with neutral(), torch.inference_mode(False), torch.enable_grad(), hooks:
            given = [
                torch.empty(
                    (_MARKED_ROWS, x.shape[1]) if role == ROWS else x.shape, dtype=x.dtype, device="meta"
                ).requires_grad_(x.requires_grad)
                for x, role in zip(region.operands, self.roles, strict=True)
            ]
            self.plain.forward(*given, *region.floats, True)
            storages = {x.untyped_storage() for x in saved if x.shape[:1] == (_MARKED_ROWS,)}
            storages -= {x.untyped_storage() for x in given}
        saved.clear()
        return int(sum(x.nbytes() for x in storages)) // _MARKED_ROWS


def _with_log_softmax_in_place(module: fx.GraphModule, fuses: bool) -> fx.GraphModule:
    """Where only some of its columns are read. That triples the rows that a chunk of a head can take."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for node in (x for x in graph.nodes if x.target is LOG_SOFTMAX and len(x.users) == 1 and not x.args[2]):
        (user,), scores = node.users, node.args[0]
        # Autograd saves none of their results, though a compiler may save that of a division.
        is_spare = len(scores.users) == 1 and scores.target in (
            kernels.product,
            CAST,
            *_SCALINGS * (not fuses),
        )
        if user.target is kernels.label_loss:
            user.target, user.args = kernels.label_loss_of_scores, (scores, *user.args[1:], is_spare)
        elif user.target is aten.gather.default:
            user.target, user.args, user.kwargs = kernels.log_softmax_at, (scores, user.args[2], is_spare), {}
        if not node.users:
            graph.erase_node(node)
    return fx.GraphModule({}, graph)


def _ignored(graph: fx.Graph) -> tuple[int, int] | None:
    """If a row with an ignored label adds nothing to any result: the labels' operand, and that label."""
    found = set()
    for node in graph.output_node().args[0]:
        while node.target in _SCALINGS and all(x.op == "placeholder" for x in node.all_input_nodes[1:]):
            node = node.args[0]
        found.add((node.args[1], node.args[3]) if node.target is kernels.label_loss else None)
    first = found.pop()
    return None if found or first is None else ([*graph.nodes].index(first[0]), first[1])


RECIPES: dict[str, Recipe] = {}  # an operator can take only their keys


class Region:
    """The terms that lead to narrow results with equal numbers of rows, as a recipe and its arguments."""

    def __init__(self, results: Sequence[Symbol], device: torch.device, *, fuses: bool) -> None:
        self.is_on_cpu = device.type == "cpu"
        self.results, self.steps, self.rows = results, matrices_of(x.term for x in results), results[0].rows
        uses = {(y, _role(x, y)): None for x in self.steps for y in x.sources if not y.width}
        self.operands, self.roles = [x for x, _ in uses], [role for _, role in uses]
        self.floats = [y for x in self.steps for y in flat(x.args) if type(y) is float]
        self.trained = [x.term.requires_grad for x in results]
        self.is_inner = any(x.func is kernels.product and x.is_narrow for x in self.steps)  # so it is no loss
        has_labels = any(x.func is kernels.label_loss for x in self.steps)
        self.name = "split_cross_entropy" if has_labels else "split_chain" if self.is_inner else "split_rows"
        # In float16 small gradients vanish without the loss scale, which comes with the backward pass.
        has_half = any(x.dtype == torch.float16 for x in self.steps)
        self.is_early = results[-1].summed is not None and self.trained[-1] and not has_half
        graph = self._graph([*uses])
        kinds = [(role, x.shape[role == ROWS :], x.dtype, x.requires_grad) for x, role in uses]
        text = f"{graph}{kinds}{[x.summed is None for x in results]}{fuses}{device.type}"
        key = hashlib.sha256(text.encode()).hexdigest()[:16]
        self.recipe = RECIPES.get(key) or RECIPES.setdefault(key, Recipe(key, graph, self, fuses=fuses))

        self.widest_bytes = self.rows * max(x.row_bytes for x in self.steps)
        self.saved_bytes = self.rows * self.recipe.saved_row_bytes
        self.eager_bytes = self.saved_bytes + 2 * self.widest_bytes  # its peak with nothing recomputed
        self.input_bytes = _SUM_BYTES * sum(math.prod(x.shape) for x, role in uses if role == ROWS)
        self.sum_bytes = _SUM_BYTES * sum(
            math.prod(x.shape) for x, role in uses if role != ROWS and x.requires_grad
        )

    def _graph(self, uses: list[tuple[Term, Any]]) -> fx.Graph:
        graph = fx.Graph()
        nodes: dict[Any, Any] = {x: graph.placeholder(f"operand{i}") for i, x in enumerate(uses)}
        floats = iter([graph.placeholder(f"float{i}") for i in range(len(self.floats))])
        is_read = graph.placeholder("is_read")

        def node(step: Term, x: Any) -> Any:
            if isinstance(x, Term):
                return nodes[x if x.width else (x, _role(step, x))]
            return next(floats) if type(x) is float else x

        for x in self.steps:
            args = fx.node.map_aggregate(tuple(x.args), partial(node, x))
            nodes[x] = args[0] if x.func is rows_of else graph.call_function(x.func, args, x.kwargs)
            nodes[x].meta[IS_SMALL] = all(y.is_narrow for y in (x, *x.sources) if y.width)
        results = [nodes[x.term] for x in self.results]
        for result in (x for x in results if x.target is kernels.product and not x.users):
            result.update_kwarg("is_read", is_read)
        graph.output(results)
        return graph

    def forward_bytes(self, held: Collection[Term]) -> int:
        """Its peak if it is run whole and saves nothing. The model's variables hold some terms."""
        last_use = {x: i for i, step in enumerate(self.steps) for x in step.sources}
        live = (
            [x for x in self.steps[: i + 1] if x in held or last_use.get(x, i) >= i]
            for i in range(len(self.steps))
        )
        return self.rows * max(sum(x.row_bytes for x in terms) for terms in live)


def _role(step: Term, operand: Term) -> Any:
    is_weight = step.func is kernels.product and operand is step.args[1]
    return ROWS if step.func is rows_of else step.dtype if is_weight else SHARED
