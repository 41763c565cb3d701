"""Recording the forward and the backward pass, from fake tensors, as one graph of pure operations."""

import random
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensorMode
from torch._subclasses.functional_tensor import FunctionalTensorMode, dispatch_functionalize
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

from remat_opt.errors import RematError, TraceError
from remat_opt.torch.traced.call import PLAIN, Call, attributes
from remat_opt.torch.traced.dropout import DECOMPOSITIONS


@dataclass
class Joint:
    """The graph, and what its nodes stand for. Dictionaries go by position among the inputs or results."""

    module: fx.GraphModule
    inputs: list[fx.Node]
    results: list[fx.Node]
    updates: dict[int, fx.Node]  # new values of the buffers and arguments that the model changes
    snapshots: set[fx.Node]  # their old values, copied before the change
    tangents: dict[int, fx.Node]  # the gradients that arrive, whose nodes start the backward pass
    gradients: dict[int, fx.Node]
    differentiable: list[bool]  # by result
    leaves: list[Any]  # of what the model returns, with `TENSOR` in place of each result
    structure: pytree.TreeSpec


TENSOR = object()


def capture(call: Call, *, loss_only: bool) -> Joint:
    """With `loss_only`, a model that returns a "loss" entry is differentiated from that alone."""
    facts: dict[str, Any] = {}
    kind = call.device.type

    def joint(*inputs: torch.Tensor) -> list[Any]:
        sources = [
            x.detach().requires_grad_(real.requires_grad)
            for x, real in zip(inputs, call.tensors, strict=True)
        ]
        # A copy takes the model's in-place changes; those that take none are removed afterwards.
        copies = [x if position < call.parameters else x.clone() for position, x in enumerate(sources)]
        returned, finals = call.run(copies)
        leaves, facts["structure"] = pytree.tree_flatten(returned)
        results = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        facts["leaves"] = [_checked_leaf(leaf) for leaf in leaves]
        facts["differentiable"] = [result.requires_grad for result in results]
        loss = returned.get("loss") if loss_only and isinstance(returned, Mapping) else None
        roots = [
            i for i, x in enumerate(results) if x.requires_grad and (x is loss or not torch.is_tensor(loss))
        ]
        wanted = [position for position, x in enumerate(sources) if x.requires_grad]
        if not roots or not wanted:
            raise TraceError(
                "Nothing that the model returns needs a gradient. Unfreeze it, or call it under no_grad."
            )
        facts["roots"], facts["wanted"] = roots, wanted
        tangents = [torch.empty_like(results[i], memory_format=torch.contiguous_format) for i in roots]
        with torch.autocast(kind, enabled=False):
            gradients = torch.autograd.grad(
                [results[i] for i in roots], [sources[i] for i in wanted], tangents, allow_unused=True
            )
        return [*results, *finals, *tangents, *gradients]

    with _tracing(call), FakeTensorMode(allow_non_fake_inputs=True) as mode:
        fakes = [
            torch.empty_strided(
                x.shape, x.stride(), dtype=x.dtype, device=call.device if x.is_meta else x.device
            )
            for x in call.tensors
        ]
        with mode, enable_python_dispatcher():
            module = make_fx(dispatch_functionalize(joint, FunctionalTensorMode()), DECOMPOSITIONS)(*fakes)
    return _read(module, call, facts)


def _checked_leaf(leaf: object) -> object:
    if isinstance(leaf, torch.Tensor):
        return TENSOR
    if not isinstance(leaf, PLAIN):
        remedy = (
            "Pass use_cache=False" if "Cache" in type(leaf).__name__ else "Return tensors in tuples or dicts"
        )
        raise TraceError(f"The model returns a {type(leaf).__name__}, which a plan cannot rebuild. {remedy}.")
    return leaf


@contextmanager
def _tracing(call: Call) -> Iterator[None]:
    """Explain a failure, and refuse a model whose Python code has effects that a graph would lose."""

    def generators() -> tuple[Any, ...]:
        numpy_state = np.random.get_state(legacy=False)["state"]
        return (
            random.getstate(),
            numpy_state["pos"],
            numpy_state["key"].tobytes(),
            torch.get_rng_state().tolist(),
        )

    before, seeds = attributes(call.modules), generators()
    saved = [(module, dict(vars(module))) for _, module in call.modules]
    try:
        with ExitStack() as stack:
            stack.enter_context(torch.enable_grad())
            # Libraries such as transformers then skip their checks on tensors' values.
            stack.enter_context(torch.compiler._compile_session_context())
            if any(isinstance(module, torch.nn.RNNBase) for module, _ in saved):
                # oneDNN's recurrent kernel has a result of unknown size.
                stack.callback(torch._C._set_mkldnn_enabled, torch._C._get_mkldnn_enabled())
                torch._C._set_mkldnn_enabled(False)
            yield
        after = attributes(call.modules)
    except RematError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:200]}"
        raise TraceError(
            f"The model cannot be traced ({cause}). Check that it runs on these arguments, and that no "
            "branch or shape depends on a tensor's values, as with .item(); or wrap the other parts."
        ) from error
    finally:
        torch.clear_autocast_cache()
        for module, values in saved:  # no fake tensor may stay behind
            vars(module).clear()
            vars(module).update(values)
    for path, name in (key for key in after if before.get(key) != after[key]):
        raise TraceError(
            f"The forward pass sets {path or 'model'}.{name}, which a plan would not repeat. Return the "
            "value, or keep it in a registered buffer."
        )
    if generators() != seeds:
        raise TraceError(
            "The forward pass draws from Python's or NumPy's generator, or reseeds PyTorch's, which a plan "
            "would not repeat. Use torch's random functions."
        )


def _read(module: fx.GraphModule, call: Call, facts: dict[str, Any]) -> Joint:
    graph = module.graph
    for alias in [node for node in graph.nodes if node.target in _ALIASES]:
        alias.replace_all_uses_with(alias.all_input_nodes[0])
        graph.erase_node(alias)
    _correct_statistics(graph)
    inputs = list(graph.find_nodes(op="placeholder"))
    finals = graph.output_node().args[0][len(facts["differentiable"]) :][: len(inputs)]
    changed, snapshots = [], set()
    for position, (source, final) in enumerate(zip(inputs, finals, strict=True)):
        copy = None if position < call.parameters else _copy_of(source)
        if final in (source, copy):
            if copy is not None:
                copy.replace_all_uses_with(source)
        elif copy is None or call.tensors[position].requires_grad:
            name = [*call.state, *["an argument"] * len(inputs)][position]
            raise TraceError(
                f"The forward pass changes {name} in place, though it is trained. Change a clone."
            )
        else:
            changed.append(position)
            snapshots.add(copy)

    outputs = iter(graph.output_node().args[0])
    results, finals = [next(outputs) for _ in facts["differentiable"]], [next(outputs) for _ in inputs]
    tangents = {position: next(outputs) for position in facts["roots"]}
    gradients = {
        position: node for position, node in zip(facts["wanted"], outputs, strict=True) if node is not None
    }
    updates = {position: finals[position] for position in changed}
    graph.output_node().args = ([*results, *updates.values(), *tangents.values(), *gradients.values()],)
    graph.eliminate_dead_code(lambda node: node.op in ("placeholder", "output") or has_effect(node))
    return Joint(
        module,
        inputs,
        results,
        updates,
        snapshots,
        tangents,
        gradients,
        facts["differentiable"],
        facts["leaves"],
        facts["structure"],
    )


def is_random(node: fx.Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def has_effect(node: fx.Node) -> bool:
    """A random operation moves the generator on, and others check or change something."""
    schema = getattr(node.target, "_schema", None)
    return is_random(node) or (schema is not None and (schema.is_mutable or not schema.returns))


_ALIASES = (torch.ops.aten.detach.default, torch.ops.aten.alias.default)


def _correct_statistics(graph: fx.Graph) -> None:
    """With float32 weights a normalisation's statistics are float32, which fake CPU kernels get wrong."""
    for node in graph.nodes:
        value = node.meta.get("val")
        if "_norm" in str(node.target) and "backward" not in str(node.target) and isinstance(value, tuple):
            if not any(source.meta["val"].dtype == torch.float32 for source in node.all_input_nodes):
                continue
            with value[0].fake_mode:
                node.meta["val"] = (value[0], *(statistic.float() for statistic in value[1:3]), *value[3:])
            for part in node.users:
                part.meta["val"] = node.meta["val"][part.args[1]]


def _copy_of(node: fx.Node) -> fx.Node:
    while node.target != torch.ops.aten.clone.default:
        node = next(iter(node.users))
    return node
