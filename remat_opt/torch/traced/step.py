"""One training step on fake tensors, recorded as a graph of pure operations."""

import threading
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from remat_opt.errors import RematError, TraceError
from remat_opt.torch.private.tensors import version_of
from remat_opt.torch.private.tracing import pure_graph, traceable_kernels
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.dropout import DECOMPOSITIONS
from remat_opt.torch.traced.origins import Origins, Site
from remat_opt.torch.traced.sizes import Sizes

TRACING_LOCK = threading.RLock()  # tracing sets flags that all threads share


@dataclass
class Outline:
    """What a step's tensors stand for. Positions are among the inputs or the results."""

    numbers: dict[int, Any]  # what it returns beside tensors, by its place among all that it returns
    differentiable: list[bool]  # by result
    reached: dict[int, set[int]]  # for each result that takes a gradient, the inputs that it goes to
    wanted: list[int]


def record(
    call: Call, sizes: Sizes, *, loss_only: bool, keeps_kernels: bool
) -> tuple[fx.GraphModule, Outline]:
    """The graph returns the results, the inputs as the model left them, the arriving gradients and the inputs'."""
    _require_device(call.device)
    caches_casts, source = torch.is_autocast_cache_enabled(), call.source
    found: list[Any] = []

    def step(*inputs: torch.Tensor) -> list[Any]:
        # The tracer turns this off, which changes the rounding for a weight that is used twice.
        torch.set_autocast_cache_enabled(caches_casts)
        found.append(origins := Origins(source.module, call.device))
        outputs, outline = _run_step(call, inputs, origins, loss_only=loss_only)
        found.append(outline)
        return outputs

    kernels = traceable_kernels(
        is_recurrent=source.is_recurrent,
        has_dropout=source.has_recurrent_dropout,
        interpolates_whole=keeps_kernels
        or call.device.type != "cpu",  # saved plans for the CPU name its parts
    )
    try:
        with TRACING_LOCK, ExitStack() as stack, kernels, sizes.mode, torch.enable_grad():
            stack.callback(torch.clear_autocast_cache)
            stack.enter_context(torch.autograd.set_multithreading_enabled(False))
            fakes = [
                sizes.stand_in(i, x, call.device if x.is_meta else x.device)
                for i, x in enumerate(call.tensors)
            ]
            return pure_graph(step, fakes, DECOMPOSITIONS), found[1]
    except RematError:
        raise
    except Exception as error:
        cause = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
        raise untraceable(found[0].site if found else Site(), cause) from error


def untraceable(site: Site, cause: str) -> TraceError:
    return site.refusal(
        f"the code cannot be traced ({cause[:200]})",
        "Check that it runs on these arguments, that no branch or shape depends on a tensor's values, as with "
        ".item(), and that each kernel is a registered operator",
    )


def _run_step(
    call: Call, inputs: Sequence[torch.Tensor], origins: Origins, *, loss_only: bool
) -> tuple[list[Any], Outline]:
    pairs = list(zip(inputs, call.tensors, strict=True))
    sources = [x.detach().requires_grad_(real.requires_grad) for x, real in pairs]
    # A copy takes the model's in-place changes; those that take none are removed afterwards.
    copies = [
        x if isinstance(real, torch.nn.Parameter) else x.clone()
        for x, real in zip(sources, call.tensors, strict=True)
    ]
    returned = origins.run(*call.arguments(copies))
    results = [x for x in returned if isinstance(x, torch.Tensor)]
    loss = returned[call.source.loss] if loss_only and call.source.loss is not None else None
    reached = {
        i: _reached(x, sources)
        for i, x in enumerate(results)
        if x.requires_grad and (loss is None or x is loss)
    }
    wanted = [position for position, x in enumerate(sources) if x.requires_grad]
    if not reached or not wanted:
        raise nothing_to_train()
    numbers = {i: x for i, x in enumerate(returned) if not isinstance(x, torch.Tensor)}
    versions = [*map(version_of, copies)]
    tangents = [torch.empty_like(results[i], memory_format=torch.contiguous_format) for i in reached]
    with torch.autocast(call.device.type, enabled=False):
        gradients = torch.autograd.grad(
            [results[i] for i in reached], [sources[i] for i in wanted], tangents, allow_unused=True
        )
    for position, x in enumerate(copies):
        if version_of(x) != versions[position]:
            raise origins.site.refusal(
                f"the backward pass changes {call.name_of(position)}, as a hook or checkpointing may",
                "Change it in the forward pass alone",
            )
    return [*results, *copies, *tangents, *gradients], Outline(
        numbers, [x.requires_grad for x in results], reached, wanted
    )


def nothing_to_train() -> TraceError:
    return Site().refusal(
        "nothing that the model returns needs a gradient", "Unfreeze it, call it under no_grad"
    )


def _reached(result: torch.Tensor, sources: list[torch.Tensor]) -> set[int]:
    """The inputs that a gradient for `result` goes to."""
    positions = {id(x): position for position, x in enumerate(sources)}
    leaves, pending, seen = [result], [result.grad_fn], set()
    while pending:
        node = pending.pop()
        if node is not None and node not in seen:
            seen.add(node)
            leaves += [node.variable] if hasattr(node, "variable") else []
            pending += [source for source, _ in node.next_functions]
    return {positions[id(leaf)] for leaf in leaves if id(leaf) in positions}


def _require_device(device: torch.device) -> None:
    """Autograd on a fake tensor still asks its device for a stream, and ends the process if there is none."""
    is_available = getattr(getattr(torch, device.type, None), "is_available", bool)
    if device.type != "cpu" and not is_available():
        raise TraceError(
            f"PyTorch cannot trace a backward pass for {device} without such a device. Trace on a machine "
            "that has one, of any size, or leave device= out to plan for the CPU's kernels."
        )
