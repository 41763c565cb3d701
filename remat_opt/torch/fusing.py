"""Cutting a graph into the kernels that gain nothing from a compiler, and the runs of light ones in between.

Products, attention and random draws stay as they are, so a plan can keep or rerun each, and a split can begin
at one. Each run becomes a *piece*, which Inductor fuses. Equal pieces share their code, at every size.
"""

import hashlib
from collections.abc import Sequence
from contextlib import nullcontext
from functools import cache, cached_property
from typing import Any

import torch
from torch import fx

from remat_opt.errors import OptionError
from remat_opt.torch.private.autograd import apply_as_usual, owning_functions
from remat_opt.torch.private.compilers import fixed_size, lacks_compiler, piece_settings, require_size
from remat_opt.torch.private.modes import Modes, without_function_modes
from remat_opt.torch.private.switches import is_any_autocast_on, without_autocast
from remat_opt.torch.private.tensors import is_alias_of

IS_SMALL = "remat_opt_is_small"  # in the `meta` of a node that takes less time than a call of a piece

_WORK, _VIEW, _HEAVY, _BARRIER = range(4)
_REDUCTIONS = """sum mean var std amax amin argmax argmin logsumexp softmax log_softmax _softmax _log_softmax
    norm vector_norm linalg_vector_norm normalize layer_norm rms_norm group_norm""".split()  # noqa: SIM905
_NAMES = {
    _WORK: """truediv logsigmoid gelu silu mish elu leaky_relu softplus hardswish hardtanh relu6 glu where
        masked_fill cat stack gather pad _to_copy nll_loss cross_entropy mse_loss label_loss picked""",
    _VIEW: """view reshape flatten unflatten transpose permute t squeeze unsqueeze expand chunk split unbind
        split_with_sizes narrow slice getitem detach contiguous""",
    # A piece is run at the place of its last call, so it can reach past these, which change nothing.
    _HEAVY: "linear matmul mm addmm bmm product conv1d conv2d conv3d scaled_dot_product_attention getattr",
}
_KINDS = {name: kind for kind, names in _NAMES.items() for name in names.split()}
_CASTS = ("to", "type", "type_as", "float", "double", "half", "bfloat16")
_PACKAGES = ("torch", "remat_opt", "_operator", "builtins")
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_MOST_LAYOUTS = 4096
_NO_COMPILER = "compile=True needs a C++ compiler on the CPU, such as g++. Leave compile out, or install one."


class Piece:
    def __init__(self, graph: fx.Graph, name: str) -> None:
        self._graph, self._name = graph, name
        self._known: dict[Any, tuple[Any, list[Any]]] = {}  # by the layouts of its arguments

    @cached_property
    def _plain(self) -> Any:
        """Dynamo would never compile code that was made while it is at work on a block."""
        return fx.GraphModule({}, self._graph).forward

    @cached_property
    def _compiled(self) -> Any:
        return torch.compile(self._plain, dynamic=True)

    def run(self, *args: Any) -> Any:
        """A tensor subclass, such as a deferred value, gets the calls one by one."""
        if any(isinstance(x, torch.Tensor) and type(x) not in _PLAIN for x in args):
            return self._plain(*args)
        with without_function_modes():
            places = [*map(id, args)]  # two arguments may be one tensor
            key = *map(_layout, args), *map(places.index, places), torch.is_grad_enabled(), _autocast(args)
        if (known := self._known.get(key)) is not None:
            function, given = known
            with without_autocast() if key[-1] else nullcontext():
                return apply_as_usual(function, *(x if i is None else args[i] for i, x in given))[0]
        return self._through_dynamo(key, args)

    def _through_dynamo(self, key: Any, args: Sequence[Any]) -> Any:
        """Its guards and wrappers take longer than a small kernel, so the function that it picks is noted."""
        applied: list[Any] = []
        try:
            with (
                Modes([], Modes.now().dispatch).in_force(),
                piece_settings(),
                owning_functions(self._name, applied),
            ):
                result = self._compiled(*args)
        except Exception as error:
            if lacks_compiler(error):
                raise OptionError(_NO_COMPILER) from None
            raise
        places = {id(x): i for i, x in enumerate(args) if type(x) in _PLAIN}
        for function, given, results in applied if len(applied) == 1 else ():
            # A float may have become a tensor of its own. Any other would go stale.
            others = (x for x in given if isinstance(x, torch.Tensor) and id(x) not in places)
            with without_function_modes():
                is_constant = not any(
                    x.dim() or is_alias_of(x, args[i]) for x in others for i in places.values()
                )
            if is_constant and results[0] is result and len(self._known) < _MOST_LAYOUTS:
                self._known[key] = (
                    function,
                    [(places.get(id(x)), None if id(x) in places else x) for x in given],
                )
        return result


_pieces: dict[str, Piece] = {}  # by a hash of their code


def fused(module: fx.GraphModule, *, is_taped: bool = False) -> fx.GraphModule:
    """Each piece has one result, so that a result with no gradient cannot spoil another's."""
    graph = fx.Graph()
    graph.output(graph.graph_copy(module.graph, {}))
    for nodes in _runs(graph):
        # The tape sees compiled code only as an autograd function, and a result with no gradient has none.
        if is_taped and not getattr(_example(nodes[-1]), "requires_grad", False):
            continue
        inputs = [*dict.fromkeys(x for node in nodes for x in node.all_input_nodes if x not in nodes)]
        own = fx.Graph()
        copies = {x: own.placeholder(f"input{i}") for i, x in enumerate(inputs)}
        for x in inputs:  # a size that the block has fixed, such as a width, gives quicker code as a constant
            for axis, size in enumerate(getattr(_example(x), "shape", ())):
                if (fixed := fixed_size(size)) is not None:
                    own.call_function(require_size, (copies[x], axis, fixed))
        for i, x in enumerate(nodes):
            copies[x] = own.create_node(
                x.op, x.target, *fx.map_arg((x.args, x.kwargs), copies.get), name=f"value{i}"
            )
        own.output(copies[nodes[-1]])
        name = hashlib.sha256(own.python_code("self").src.encode()).hexdigest()[:16]
        piece = _pieces.setdefault(name, Piece(own, name))
        with graph.inserting_after(nodes[-1]):
            call = _as_function(piece.run)
            nodes[-1].replace_all_uses_with(graph.call_function(call, tuple(inputs)))
        for x in reversed(nodes):
            graph.erase_node(x)
    return fx.GraphModule(module, graph)


def _layout(x: Any) -> Any:
    return (x.shape, x.stride(), x.dtype, x.device, x.requires_grad) if type(x) in _PLAIN else (type(x), x)


def _autocast(args: Sequence[Any]) -> Any:
    if not is_any_autocast_on():
        return None
    kinds = {x.device.type for x in args if type(x) in _PLAIN}
    return tuple([(torch.is_autocast_enabled(x), torch.get_autocast_dtype(x)) for x in sorted(kinds)])


def _as_function(method: Any) -> Any:
    def piece(*args: Any) -> Any:
        return method(*args)

    return piece


def _runs(graph: fx.Graph) -> list[list[fx.Node]]:
    """From the end: a light node joins the run of its users, if they are all in one."""
    runs: list[list[fx.Node]] = []
    run_of: dict[fx.Node, int] = {}
    for node in reversed(graph.nodes):
        kind, users = _kind(node), {run_of.get(x) for x in node.users}
        if kind == _BARRIER:
            run_of = {}
        elif kind != _HEAVY and len(users) == 1 and (number := users.pop()) is not None:
            runs[run_of.setdefault(node, number)].insert(0, node)
        elif kind == _WORK and not isinstance(_example(node), tuple):
            run_of[node] = len(runs)
            runs.append([node])
    return [nodes for nodes in runs if sum(_kind(x) == _WORK and not x.meta.get(IS_SMALL) for x in nodes) > 1]


def _example(node: fx.Node) -> Any:
    """Dynamo's stand-in for its result. A chunk's graph has none."""
    return node.meta.get("example_value")


def _kind(node: fx.Node) -> int:
    example, target, inputs = _example(node), node.target, [*map(_example, node.all_input_nodes)]
    if node.op == "placeholder" or isinstance(example, torch.SymInt | int | torch.Size):
        return _HEAVY
    if node.op == "call_method":
        name = target
    elif node.op == "call_function" and str(getattr(target, "__module__", "")).startswith(_PACKAGES):
        name = getattr(target, "__name__", "").partition(".")[0]
    else:
        return _BARRIER
    if name.endswith("_") or "out" in node.kwargs:
        return _BARRIER
    if name in _REDUCTIONS:
        return _WORK
    if name in _CASTS and isinstance(example, torch.Tensor):
        return (
            _BARRIER
            if inputs[0].device != example.device
            else _VIEW
            if inputs[0].dtype == example.dtype
            else _WORK
        )
    if name == "getitem" and any(isinstance(x, torch.Tensor) for x in inputs[1:]):
        return _HEAVY
    kind = _KINDS.get(name, _WORK if _is_pointwise(name) else _BARRIER)
    is_in_place = kind == _WORK and any(x is True for x in (*node.args, node.kwargs.get("inplace")))
    return _BARRIER if is_in_place else kind


@cache
def _is_pointwise(name: str) -> bool:
    packet: Any = getattr(torch.ops.aten, name, None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()
    tags = {tag for x in overloads for tag in getattr(packet, x).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags
