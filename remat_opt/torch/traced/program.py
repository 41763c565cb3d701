"""Running a plan's steps, as one autograd function."""

import operator
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx
from torch.utils import _pytree as pytree

from remat_opt._support.files import PathLike
from remat_opt.core.result import Result
from remat_opt.core.schedule import Step
from remat_opt.errors import TraceError
from remat_opt.torch.generators import Seeds
from remat_opt.torch.optimizers import steps_so_far, was_stepped
from remat_opt.torch.paging import Page, Pager
from remat_opt.torch.tensors import Layout, storage_bytes, tensors_in
from remat_opt.torch.traced.capture import Joint, is_random, may_draw
from remat_opt.torch.traced.lowering import END, TURN, Lowered
from remat_opt.torch.traced.overruns import warn_of_overrun
from remat_opt.torch.traced.sites import USE_THE_TAPE
from remat_opt.torch.traced.step import TENSOR
from remat_opt.torch.traced.views import Views


class Program:
    """A plan, cut in two where the backward pass starts."""

    def __init__(
        self,
        joint: Joint,
        lowered: Lowered,
        plan: Result,
        device: torch.device,
        page_directory: PathLike | None,
    ) -> None:
        self.joint, self.lowered, self.plan = joint, lowered, plan
        self.device, self.page_directory = device, page_directory
        self.runs: weakref.WeakSet[_Run] = weakref.WeakSet()
        self.is_strict = False  # the budget is for more than one plain step
        steps = list(plan.schedule or ())
        turn = steps.index(Step("compute", TURN))
        # The two markers hold nothing, and paging what the caller holds would change nothing.
        idle = lowered.held | {TURN, END}

        def real(steps: list[Step]) -> list[Step]:
            return [
                s
                for s in steps
                if s.node not in idle or (s.action == "compute" and s.node in lowered.operations)
            ]

        self.forward, self.backward = real(steps[:turn]), real(steps[turn + 1 :])
        runs = Counter(step.node for step in steps if step.action == "compute")
        self.replayed = {
            name for name, node in lowered.operations.items() if runs[name] > 1 and may_draw(node)
        }
        self.constants = {
            node: operator.attrgetter(str(node.target))(joint.module)
            for node in joint.module.graph.find_nodes(op="get_attr")
        }
        constant_tensors = [node for node, x in self.constants.items() if isinstance(x, torch.Tensor)]
        self.views = Views(joint.module.graph.nodes, {*lowered.owned, *joint.inputs, *constant_tensors})
        later = {step.node for step in self.backward if step.action == "compute"}
        self.read_later = {u for u, v in lowered.graph.edges if v in later or v == END}
        self.inputs_read_later = self._inputs_read_by([lowered.operations[str(name)] for name in later])

    def __call__(self, tensors: Sequence[torch.Tensor]) -> Any:
        results = iter(_Planned.apply(self, *tensors))
        leaves = [next(results) if leaf is TENSOR else leaf for leaf in self.joint.outline.leaves]
        return pytree.tree_unflatten(leaves, self.joint.outline.structure)

    def fed_only_by(self, absent: set[int]) -> set[fx.Node]:
        """The nodes that depend on the gradients of these results, and on no other's."""
        if not absent:
            return set()
        feeds = {node: {position} for position, node in self.joint.tangents.items()}
        for node in self.joint.module.graph.nodes:
            if sources := [feeds[source] for source in node.all_input_nodes if source in feeds]:
                feeds.setdefault(node, set().union(*sources))
        return {node for node, positions in feeds.items() if positions <= absent}

    def _inputs_read_by(self, operations: list[fx.Node]) -> list[fx.Node]:
        pending, seen = [source for node in operations for source in node.all_input_nodes], set()
        while pending:
            node = pending.pop()
            if node not in seen and node not in self.lowered.owned:
                seen.add(node)
                pending += node.all_input_nodes
        return [node for node in self.joint.inputs if node in seen]


class _Run:
    """One step's tensors. They are held here, and not by autograd, so that each can go on time."""

    def __init__(self, program: Program, inputs: Sequence[torch.Tensor]) -> None:
        self.program = program
        self.given: dict[fx.Node, Any] = (
            dict(zip(program.joint.inputs, inputs, strict=True)) | program.constants
        )
        self.resident: dict[Any, torch.Tensor] = {}
        self.pager = Pager(program.page_directory)
        self.pages: dict[Any, tuple[Layout, Page]] = {}
        self.seeds: dict[str, Seeds] = {}
        self.idle: set[fx.Node] = set()  # what eager would skip, since no gradient arrived for it

    @property
    def bytes(self) -> int:
        return sum(map(storage_bytes, self.resident.values()))

    def value(self, node: fx.Node) -> Any:
        """A view is built anew for each use, so that none keeps its storage alive."""
        tensor = self.program.lowered.owned.get(node)
        if tensor is not None:
            return self.resident[tensor]
        if node in self.given:
            return self.given[node]
        if node.meta.get("val") is None:
            return None
        views = self.program.views
        root = views.roots.get(node)
        return self._call(node) if root is None else views.build(node, self.value(root), self._call)

    def follow(self, steps: list[Step]) -> None:
        with torch.autocast(self.program.device.type, enabled=False):  # its casts are in the graph
            for action, name in steps:
                if action == "free":
                    self.resident.pop(name, None)  # an operation that only checks has no tensor
                elif action == "compute":
                    self._compute(str(name))
                elif action == "page_out":
                    self.pages[name] = (
                        Layout.of(self.resident[name]),
                        self.pager.write(self.resident[name].untyped_storage()),
                    )
                else:
                    layout, page = self.pages[name]
                    self.resident[name] = layout.view(page.read())

    def _call(self, node: fx.Node) -> Any:
        target: Callable[..., Any] = node.target
        kwargs = fx.node.map_arg(node.kwargs, self.value) if node.kwargs else {}
        return target(*fx.node.map_arg(node.args, self.value), **kwargs)

    def _compute(self, name: str) -> None:
        lowered = self.program.lowered
        node = lowered.operations[name]
        made = self._call_with_seed(node) if name in self.program.replayed else self._call(node)
        for tensor, value in zip(
            lowered.results[name], made if isinstance(made, list | tuple) else [made], strict=True
        ):
            if tensor is not None:
                # A zero gradient times an infinite slope must not spoil the gradients that did arrive.
                is_idle = node in self.idle and value is not None and value.is_floating_point()
                self.resident[tensor] = value.nan_to_num_(0, 0, 0) if is_idle else value

    def _call_with_seed(self, node: fx.Node) -> Any:
        """A rerun draws what the first run drew, and leaves the generator as it found it."""
        if node.name in self.seeds:
            with self.seeds[node.name].replayed():
                return self._call(node)
        generator = node.kwargs.get("generator")
        device = tensors_in(node.meta["val"])[0].device if is_random(node) else self.program.device
        is_custom = node.target.namespace not in ("aten", "remat_opt")
        self.seeds[node.name] = Seeds(device, generator and self.given[generator], everything=is_custom)
        return self._call(node)


class _Planned(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, program: Program, *inputs: torch.Tensor) -> tuple[torch.Tensor, ...]:
        joint, run = program.joint, _Run(program, inputs)
        program.runs.add(run)
        run.follow(program.forward)
        results = tuple(run.value(node).detach() for node in joint.results)
        for position, node in joint.updates.items():
            inputs[position].copy_(run.value(node))
        for name in program.lowered.held - program.read_later:
            run.resident.pop(name, None)
        shared = [run.given[node] for node in program.inputs_read_later]
        shared += [run.resident[name] for name in program.lowered.held if name in run.resident]
        ctx.run, ctx.versions = run, [(tensor, tensor._version) for tensor in shared]
        ctx.steps = steps_so_far()
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(
            *(x for x, wanted in zip(results, joint.outline.differentiable, strict=True) if not wanted)
        )
        return results

    @staticmethod
    def backward(ctx: Any, *arrived: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
        if torch.is_grad_enabled():
            raise TraceError(
                "A traced step has no gradients of gradients, which create_graph=True asks for. Leave it "
                f"out, or {USE_THE_TAPE}."
            )
        run: _Run | None = ctx.run
        if run is None:
            raise RuntimeError(
                "Trying to backward through the graph a second time. Pass retain_graph=True the first time."
            )
        if any(
            x._version != version or was_stepped(x.untyped_storage(), ctx.steps)
            for x, version in ctx.versions
        ):
            raise RuntimeError(
                "A parameter, argument or result was modified by an inplace operation before backward."
            )
        joint = run.program.joint
        if any(
            tangent is not None and position not in joint.tangents for position, tangent in enumerate(arrived)
        ):
            raise TraceError(
                "A gradient arrived for a result other than the loss, which the plan does not cover. Wrap "
                "the model with loss_only=False."
            )
        absent = {position for position in joint.tangents if arrived[position] is None}
        reached = set().union(*(inputs for i, inputs in joint.outline.reached.items() if i not in absent))
        run.idle = run.program.fed_only_by(absent)
        retained = dict(run.resident) if torch._C._autograd._get_current_graph_task_keep_graph() else None
        if retained is not None and run.program.is_strict:
            warn_of_overrun(run.program.plan, run.bytes, "retain_graph=True", "Raise the budget")
        try:
            for position, node in joint.tangents.items():
                like, tangent = node.meta["val"], arrived[position]
                if tangent is None:
                    tangent = torch.zeros(like.shape, dtype=like.dtype, device=like.device)
                run.resident[node.name] = tangent.contiguous()
            run.follow(run.program.backward)
            gradients = {
                position: run.value(node) for position, node in joint.gradients.items() if position in reached
            }
        finally:
            run.resident = retained or {}
            if retained is None:
                run.pages.clear()
                ctx.run = ctx.versions = None
        return None, *(gradients.get(position) for position in range(len(joint.inputs)))
