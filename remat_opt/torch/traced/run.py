"""Following a program's steps, with the tensors of one call."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from remat_opt.core.schedule import Step
from remat_opt.torch.generators import Seeds
from remat_opt.torch.paging import Arrival, Page, Pager
from remat_opt.torch.tensors import Layout, is_plain, storage_bytes, tensors_in
from remat_opt.torch.traced.capture import is_random
from remat_opt.torch.traced.program import Program, Segment
from remat_opt.torch.traced.sizes import Values, is_size


class Run:
    """One call's tensors. They are held here, and not by autograd, so that each can go on time."""

    def __init__(self, program: Program, values: Values) -> None:
        self.program, self.values = program, values
        self.size = program.joint.sizes.bound_to(values)
        self.given: dict[fx.Node, Any] = dict(program.joint.constants)
        self.resident: dict[Any, torch.Tensor] = {}
        self.pager = Pager(program.page_directory, program.plan.channels)
        self.pages: dict[Any, tuple[Layout, Page]] = {}
        self.arriving: dict[Any, Arrival] = {}  # resident, but not to be read before it is waited for
        self.set_aside: list[Any] = []  # paged for the next backward pass
        self.seeds: dict[str, Seeds] = {}
        self.absent: frozenset[int] = frozenset()  # the results for which no gradient arrived
        program.runs.add(self)

    @property
    def bytes(self) -> int:
        return sum(map(storage_bytes, self.resident.values()))

    def forward(self, inputs: Sequence[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        program, joint = self.program, self.program.joint
        self.given.update(zip(joint.inputs, inputs, strict=True))
        self.follow(program.forward)
        results = tuple(self.value(node).detach() for node in joint.results)
        for position, node in joint.updates.items():
            inputs[position].copy_(self.value(node))
        for name in program.lowered.held - program.read_later:
            self.resident.pop(name, None)
        return results

    def begin_backward(self) -> None:
        """For a subclass, which may have to make room first."""

    def finish(self) -> None:
        self.resident, self.given = {}, {}
        self.drop_pages()

    def drop_pages(self) -> None:
        self.arriving.clear()
        self.pages.clear()
        self.set_aside = []

    def value(self, node: fx.Node) -> Any:
        """A view is built anew for each use, so that none keeps its storage alive."""
        tensor = self.program.lowered.owned.get(node)
        if tensor is not None:
            return self._arrived(tensor) if self.arriving else self.resident[tensor]
        if node in self.given:
            return self.given[node]
        if is_size(node):
            return self.size(node.meta["size"])
        if node.meta.get("val") is None:
            return None
        views = self.program.views
        root = None if self.values else views.roots.get(node)  # it remembers layouts, which sizes change
        return self._call(node) if root is None else views.build(node, self.value(root), self._call)

    def follow(self, steps: Sequence[Step | Segment]) -> None:
        with torch.autocast(self.program.device.type, enabled=False):  # its casts are in the graph
            for step in steps:
                if isinstance(step, Segment):
                    self._run_segment(step)
                    continue
                action, name = step
                if action == "free":
                    self._free(name)
                elif action == "compute":
                    self._compute(str(name))
                elif action == "page_out":
                    self._page_out(name)
                else:
                    self._page_in(name)

    def _free(self, name: Any) -> None:
        if name in self.pages:
            self.pages[name][1].wait()
            self.arriving.pop(name, None)
        self.resident.pop(name, None)  # an operation that only checks has no tensor

    def _page_out(self, name: Any) -> None:
        tensor = self._arrived(name)
        self.pages[name] = Layout.of(tensor), self.pager.write(tensor.untyped_storage())

    def _page_in(self, name: Any) -> None:
        layout, page = self.pages[name]
        arrival = self.arriving[name] = page.fetch()
        self.resident[name] = layout.view(arrival.storage)

    def _arrived(self, name: Any) -> torch.Tensor:
        if name in self.arriving:
            self.arriving[name].wait()
            del self.arriving[name]
        return self.resident[name]

    def retain(self) -> dict[Any, torch.Tensor]:
        """The tensors to hold for another backward pass. A plan with a storage pages most instead."""
        program = self.program
        self.set_aside = [
            name
            for name, x in self.resident.items()
            if program.pages
            and name not in program.lowered.held
            and x.device == program.device
            and is_plain(x)
        ]
        for name in self.set_aside:
            if name not in self.pages:
                self._page_out(name)
        return {name: self._arrived(name) for name in self.resident.keys() - self.set_aside}

    def resume(self) -> None:
        for name in self.set_aside:
            if name not in self.resident:
                self._page_in(name)

    def _run_segment(self, segment: Segment) -> None:
        """The kernel empties its list of arguments, and so frees each that nothing else holds."""
        arguments = [self.values[symbol] for symbol in segment.symbols]
        arguments += [torch.tensor(flag <= self.absent, device=self.program.device) for flag in segment.flags]
        arguments += [self._as_traced(node) for node in segment.inputs]
        for name in segment.freed:
            self._free(name)
        self.resident.update(zip(segment.outputs, segment.kernel(arguments), strict=True))

    def _as_traced(self, node: fx.Node) -> torch.Tensor:
        """Compiled code is for one layout, and a kernel outside it may choose another than its fake one."""
        x, strides = self.value(node), tuple(map(self.size, node.meta["val"].stride()))
        if x.stride() == strides or all(
            length < 2 or a == b for length, a, b in zip(x.shape, x.stride(), strides, strict=True)
        ):
            return x
        return x.new_empty_strided(x.shape, strides).copy_(x)

    def _call(self, node: fx.Node) -> Any:
        target: Callable[..., Any] = node.target
        kwargs = fx.node.map_arg(node.kwargs, self.value) if node.kwargs else {}
        return target(*fx.node.map_arg(node.args, self.value), **kwargs)

    def _compute(self, name: str) -> None:
        program = self.program
        node = program.lowered.operations[name]
        made = self._call_with_seed(node) if name in program.replayed else self._call(node)
        # A zero gradient times an infinite slope must not spoil the gradients that did arrive.
        is_idle = self.absent and node in program.joint.feeds and program.joint.feeds[node] <= self.absent
        for tensor, value in zip(
            program.lowered.results[name], made if isinstance(made, list | tuple) else [made], strict=True
        ):
            if tensor is not None:
                is_cleared = is_idle and value is not None and value.is_floating_point()
                self.resident[tensor] = value.nan_to_num_(0, 0, 0) if is_cleared else value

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
