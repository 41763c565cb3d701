"""A graph that Dynamo has made, and one call of it."""

import math
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import fx

from remat_opt.torch.devices import device_of
from remat_opt.torch.private import switches
from remat_opt.torch.private.tracing import RECURRENT
from remat_opt.torch.tensors import resident_bytes, tensors_in

_SWITCHES = switches.ATTENTION + switches.LIBRARIES  # they choose operators, and Dynamo does not guard them
_ARITHMETIC = {"item", "getitem", "add", "sub", "mul", "truediv", "pow", "sqrt", "detach", "cpu"}


class Request(NamedTuple):
    """A call of `forward`, which uses the parameters and buffers of `model`."""

    model: torch.nn.Module
    forward: Callable[..., Any]
    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def tensors(self) -> list[torch.Tensor]:
        return [*self.model.parameters(), *self.model.buffers(), *tensors_in((self.args, self.kwargs))]


def the_loss(tensor: torch.Tensor) -> torch.Tensor:
    """Its call in a graph tells which result is the loss."""
    return tensor


def _name_of(node: fx.Node) -> str:
    """Of the function or method that it calls. Dynamo adds the prefix to NumPy's."""
    return str(getattr(node.target, "__name__", node.target)).removeprefix("wrapped_")


class Source:
    """Dynamo's guards vouch for the graph whenever it is called with tensors, their lengths and numbers."""

    def __init__(self, module: fx.GraphModule, args: Sequence[Any], request: Request | None) -> None:
        self.module, graph = module, module.graph
        # Saved plans rest on the model's own order of tensors, where Dynamo's is that of first use.
        ranks = {id(x): rank for rank, x in enumerate(request.tensors() if request else ())}
        positions = (i for i, x in enumerate(args) if isinstance(x, torch.Tensor))
        self.positions = sorted(positions, key=lambda i: ranks.get(id(args[i]), math.inf))
        self.places = list(graph.find_nodes(op="placeholder"))
        examples = [node.meta.get("example_value") for node in self.places]
        shapes = enumerate(examples[i].shape for i in self.positions)
        sizes = {(position, dim): n for position, shape in shapes for dim, n in enumerate(shape)}
        self.varying = {axis: n.node.expr for axis, n in sizes.items() if isinstance(n, torch.SymInt)}
        # The arguments that are the length of another, which a trace must read there to let it vary.
        axes = {formula: axis for axis, formula in self.varying.items()}
        formulas = {i: x.node.expr for i, x in enumerate(examples) if isinstance(x, torch.SymInt)}
        self.lengths = {i: axes[formula] for i, formula in formulas.items() if formula in axes}
        # Numbers that the code takes out of a tensor. Dynamo also passes a float that may change in one.
        self.items = [x for x in graph.nodes if _name_of(x) == "item" and _is_known_ahead(x)]
        self.recurrent = [x for x in graph.nodes if _name_of(x) in RECURRENT]
        results = list(graph.output_node().args[0])
        losses = [node.args[0] for node in graph.find_nodes(op="call_function", target=the_loss)]
        self.loss = results.index(losses[0]) if losses and losses[0] in results else None
        # A graph between two breaks may only look at a trained tensor, as to log its norm.
        values = (node.meta.get("example_value") for node in graph.output_node().all_input_nodes)
        self.has_gradients = any(x is None or getattr(x, "requires_grad", False) for x in values)


def _is_known_ahead(node: fx.Node) -> bool:
    if node.op == "placeholder":
        return not getattr(node.meta.get("example_value"), "requires_grad", False)
    sources = node.all_input_nodes
    is_unshared = all(x.op == "placeholder" or len(x.users) == 1 for x in sources)  # so nothing writes to it
    return _name_of(node) in _ARITHMETIC and is_unshared and all(map(_is_known_ahead, sources))


class Call:
    """`stands_for` is the device of tensors on the meta device. A backend's call has no `request`."""

    def __init__(self, source: Source, args: Sequence[Any], stands_for: Any, request: Request | None) -> None:
        self.source, self.args, self._request = source, args, request
        self.model = request.model if request else source.module
        self.tensors: list[torch.Tensor] = [args[i] for i in source.positions]
        is_meta = stands_for is not None and any(x.is_meta for x in self.tensors)
        self.device = torch.device(stands_for) if is_meta else device_of(self.tensors)
        wants_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in self.tensors)
        self.is_trained = wants_gradients and source.has_gradients
        self.read_ahead: set[int] = set()  # the ids of the tensors that `items` come from
        self.items = {node: self._value_of(node) for node in source.items}

    def _value_of(self, node: fx.Node) -> Any:
        if node.op == "placeholder":
            self.read_ahead.add(id(value := self.args[self.source.places.index(node)]))
            return value
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._value_of)
        function = getattr(torch.Tensor, node.target) if node.op == "call_method" else node.target
        return function(*args, **kwargs)

    @property
    def trained(self) -> list[torch.Tensor]:
        return [x for x in self.tensors if isinstance(x, torch.nn.Parameter) and x.requires_grad]

    @cached_property
    def unread_bytes(self) -> int:
        """The budget also covers the model's tensors and the arguments that the graph does not read."""
        read, around = set(map(id, self.tensors)), self._request.tensors() if self._request else ()
        unread = {id(x): x for x in around if id(x) not in read}.values()
        return sum(x.nbytes if x.is_meta else resident_bytes(x, self.device) for x in unread)

    def name_of(self, position: int) -> str:
        named = (*self.model.named_parameters(), *self.model.named_buffers())
        return next((name for name, x in named if x is self.tensors[position]), "a given tensor")

    def arguments(self, tensors: Sequence[torch.Tensor]) -> list[Any]:
        """The call's own, with a stand-in for each tensor."""
        given = dict(zip(self.source.positions, tensors, strict=True))
        given |= {i: tensors[owner].size(dim) for i, (owner, dim) in self.source.lengths.items()}
        return [given.get(i, x) for i, x in enumerate(self.args)]

    def key(self) -> tuple[Any, ...]:
        """Equal for calls that one trace serves, if it has their sizes."""
        others = (x for i, x in enumerate(self.args) if i not in self.source.lengths)
        numbers = [x for x in (*others, *self.items.values()) if not isinstance(x, torch.Tensor)]
        return self.source, numbers, [read() for read, _ in _SWITCHES]
