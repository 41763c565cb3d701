"""A graph that Dynamo has made, and one call of it."""

from collections.abc import Sequence
from functools import cached_property
from typing import Any

import torch
from torch import fx

from remat_opt.torch.devices import device_of
from remat_opt.torch.private import switches
from remat_opt.torch.private.tracing import RECURRENT
from remat_opt.torch.traced.sizes import Axis

_SWITCHES = switches.ATTENTION + switches.LIBRARIES  # which choose operators, and which Dynamo does not guard


def the_loss(tensor: torch.Tensor) -> torch.Tensor:
    """Its call in a graph tells which result is the loss."""
    return tensor


class Source:
    """Dynamo's guards vouch for it whenever it is called. Its arguments are tensors, their lengths and numbers."""

    def __init__(self, module: fx.GraphModule, name: str = "GraphModule") -> None:
        self.module, self.name, graph = module, name, module.graph
        self.places = list(graph.find_nodes(op="placeholder"))
        self.numbers = _unwrap_numbers(module)
        examples = [node.meta.get("example_value") for node in self.places]
        self.axes = {
            length.node.expr: (position, dim)
            for position, x in enumerate(examples)
            for dim, length in enumerate(x.shape if isinstance(x, torch.Tensor) else ())
            if isinstance(length, torch.SymInt)
        }
        self.varying = [
            (i, dim)
            for i, x in enumerate(examples)
            if isinstance(x, torch.Tensor)
            for dim, length in enumerate(x.shape)
            if isinstance(length, torch.SymInt)
        ]
        # The arguments that are the length of another, which a trace must read there to let it vary.
        self.lengths = {
            i: self.axes[x.node.expr]
            for i, x in enumerate(examples)
            if isinstance(x, torch.SymInt) and x.node.expr in self.axes
        }
        results = list(graph.output_node().args[0])
        losses = [node.args[0] for node in graph.find_nodes(op="call_function", target=the_loss)]
        self.loss = results.index(losses[0]) if losses and losses[0] in results else None
        # A graph between two breaks may only look at a trained tensor, as to log its norm.
        values = (node.meta.get("example_value") for node in graph.output_node().all_input_nodes)
        self.has_gradients = any(x is None or getattr(x, "requires_grad", False) for x in values)
        recurrent = [x for x in graph.nodes if getattr(x.target, "__name__", "") in RECURRENT]
        self.is_recurrent = bool(recurrent)
        self.has_recurrent_dropout = any(type(x) is float and x > 0 for node in recurrent for x in node.args)


class Call:
    """`stands_for` is the device of tensors on the meta device, and `others` are bytes that it does not read."""

    def __init__(
        self, source: Source, args: Sequence[Any], stands_for: torch.device | str | None, others: int = 0
    ) -> None:
        self.source, self._stands_for, self.others = source, stands_for, others
        self.args = [x.item() if i in source.numbers else x for i, x in enumerate(args)]
        self._positions = [i for i, x in enumerate(self.args) if isinstance(x, torch.Tensor)]
        self.tensors: list[torch.Tensor] = [self.args[i] for i in self._positions]

    @property
    def is_trained(self) -> bool:
        return (
            torch.is_grad_enabled()
            and self.source.has_gradients
            and any(x.requires_grad for x in self.tensors)
        )

    @property
    def trained(self) -> list[torch.Tensor]:
        return [x for x in self.tensors if isinstance(x, torch.nn.Parameter) and x.requires_grad]

    @property
    def varying(self) -> list[Axis]:
        return [(self._positions.index(i), dim) for i, dim in self.source.varying if i in self._positions]

    @cached_property
    def device(self) -> torch.device:
        if self._stands_for is not None and any(x.is_meta for x in self.tensors):
            return torch.device(self._stands_for)
        return device_of(self.tensors)

    def name_of(self, position: int) -> str:
        """Dynamo's, such as `l_model_buffers_total_`."""
        return str(self.source.places[self._positions[position]].name)

    def arguments(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """The call's own, with a stand-in for each tensor."""
        args = list(self.args)
        for position, tensor in zip(self._positions, tensors, strict=True):
            args[position] = tensor
        for position, (owner, dim) in self.source.lengths.items():
            args[position] = args[owner].size(dim)
        return args

    def key(self) -> tuple[Any, ...]:
        """Equal for calls that one trace serves, if it has their sizes."""
        numbers = [
            x
            for i, x in enumerate(self.args)
            if not isinstance(x, torch.Tensor) and i not in self.source.lengths
        ]
        return self.source, numbers, [read() for read, _ in _SWITCHES]


def _unwrap_numbers(module: fx.GraphModule) -> set[int]:
    """Dynamo passes a float that may change as a tensor. The graph takes those arguments as numbers again."""
    positions = set()
    for position, node in enumerate(module.graph.find_nodes(op="placeholder")):
        readers = list(node.users)
        is_number = getattr(node.meta.get("grapharg"), "pass_arg_as_tensor", False)
        if is_number and readers and all((x.op, x.target) == ("call_method", "item") for x in readers):
            positions.add(position)
            for reader in readers:
                reader.replace_all_uses_with(node)
                module.graph.erase_node(reader)
    module.recompile()
    return positions
