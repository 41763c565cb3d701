"""Compiling consecutive steps of a program with Inductor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv, statically_known_true

from remat_opt.core.schedule import Step
from remat_opt.errors import OptionError
from remat_opt.torch.conditions import neutral
from remat_opt.torch.private.compilers import inductor_kernel
from remat_opt.torch.private.tracing import FakeTensorMode, original_formula
from remat_opt.torch.traced.program import Program, Segment
from remat_opt.torch.traced.sizes import Binding, is_size
from remat_opt.torch.traced.step import TRACING_LOCK


def compile_steps(program: Program, steps: Sequence[Step]) -> Segment:
    """`steps` compute and free, and draw no random numbers."""
    replay, sizes = _Replay(program, steps), program.joint.sizes
    mode = sizes.mode if sizes.symbols else FakeTensorMode(allow_non_fake_inputs=True, shape_env=ShapeEnv())
    with TRACING_LOCK, neutral():
        try:
            kernel = inductor_kernel(replay, replay.examples, mode)
        except Exception as error:
            cause = str(error).strip().partition("\n")[0][:200]
            raise OptionError(f"Inductor cannot compile this step ({cause}). Leave compile out.") from error
    return Segment(kernel, replay.symbols, replay.flags, replay.inputs, replay.freed, replay.outputs)


class _Replay:
    """The steps as a pure function of a segment's arguments. A rerun is written out again."""

    def __init__(self, program: Program, steps: Sequence[Step]) -> None:
        self._joint, self._lowered, self._steps = program.joint, program.lowered, steps
        sizes = self._joint.sizes
        self.symbols = [i for i, x in enumerate(sizes.symbols) if x.node.expr is original_formula(x)]
        inputs: dict[fx.Node, None] = {}
        made: dict[str, None] = {}
        self.freed: list[str] = []
        for action, name in steps:
            if action == "free":
                self.freed += [] if name in made else [str(name)]
                made.pop(str(name), None)
            else:
                reads = self._reads(self._lowered.operations[str(name)])
                inputs |= dict.fromkeys(x for x in reads if self._lowered.owned.get(x) not in made)
                made |= dict.fromkeys(filter(None, self._lowered.results[str(name)]))
        self.inputs, self.outputs = list(inputs), list(made)
        computed = (self._lowered.operations[str(name)] for action, name in steps if action == "compute")
        self._masked = {node: self._joint.feeds[node] for node in computed if self._meets_others(node)}
        self.flags = list(dict.fromkeys(self._masked.values()))
        self._device = program.device

    def _meets_others(self, node: fx.Node) -> bool:
        """Whether it is a gradient that is added to another result's, which it must not spoil when absent."""
        feeds = self._joint.feeds
        return node in feeds and any(
            feeds[user] != feeds[node]
            or (user.name not in self._lowered.operations and self._meets_others(user))
            for user in node.users
            if user.op != "output"
        )

    def _reads(self, node: fx.Node) -> list[fx.Node]:
        """The tensors that own the storage of its arguments."""
        return [
            root
            for x in node.all_input_nodes
            for root in ([x] if x in self._lowered.owned or x.op != "call_function" else self._reads(x))
            if isinstance(root.meta.get("val"), torch.Tensor)
        ]

    def examples(self) -> list[Any]:
        tensors = (node.meta["val"] for node in self.inputs)
        return [
            *(self._joint.sizes.symbols[symbol] for symbol in self.symbols),
            *(torch.empty((), dtype=torch.bool, device=self._device) for _ in self.flags),
            *(torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device=x.device) for x in tensors),
        ]

    def __call__(self, *arguments: Any) -> tuple[torch.Tensor, ...]:
        rest, symbols = iter(arguments), self._joint.sizes.symbols
        size = Binding({symbols[symbol].node.expr: next(rest) for symbol in self.symbols})
        flags = {flag: next(rest) for flag in self.flags}
        owned = self._lowered.owned
        known: dict[Any, Any] = {owned.get(node, node): next(rest) for node in self.inputs}

        def value(node: fx.Node) -> Any:
            if owned.get(node, node) in known:
                return known[owned.get(node, node)]
            if is_size(node):
                return size(node.meta["size"])
            return None if node.meta.get("val") is None else call(node)

        def call(node: fx.Node) -> Any:
            args, kwargs = fx.node.map_arg((node.args, node.kwargs), value)
            return node.target(*args, **kwargs)

        for name in (str(name) for action, name in self._steps if action == "compute"):
            node = self._lowered.operations[name]
            made, traced = (x if isinstance(x, list | tuple) else [x] for x in (call(node), node.meta["val"]))
            for tensor, x, like in zip(self._lowered.results[name], made, traced, strict=True):
                if tensor is not None:
                    is_masked = node in self._masked and x.is_floating_point()
                    x = x.masked_fill(flags[self._masked[node]], 0) if is_masked else x
                    known[tensor] = _laid_out(x, like, size)
        return tuple(known[name] for name in self.outputs)


def _laid_out(x: torch.Tensor, like: torch.Tensor, size: Binding) -> torch.Tensor:
    """The trace's views rest on its strides, which a decomposition may not keep."""
    axes = zip(like.shape, x.stride(), like.stride(), strict=True)
    if all(statically_known_true(length == 1) or statically_known_true(a == b) for length, a, b in axes):
        return x
    return torch.ops.prims.inductor_force_stride_order(x, [*map(size, like.stride())])
