"""One training step, run on fake tensors and recorded as a graph of pure operations."""

import threading
from collections.abc import Sequence
from typing import Any

import torch

from remat_opt.errors import RematError, TraceError
from remat_opt.torch.private.modes import Modes
from remat_opt.torch.private.tensors import version_of
from remat_opt.torch.private.tracing import pure_graph, traceable_kernels
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.dropout import DECOMPOSITIONS
from remat_opt.torch.traced.joint import Joint, Outline
from remat_opt.torch.traced.origins import NOTHING_TO_TRAIN, Origins, Refusal
from remat_opt.torch.traced.sizes import Sizes

TRACING_LOCK = threading.RLock()  # tracing sets flags that all threads share


def capture(call: Call, sizes: Sizes, *, loss_only: bool, keeps_kernels: bool = False) -> Joint:
    """With `loss_only`, a model that returns a "loss" entry is differentiated from that alone."""
    device, caches_casts = call.device, torch.is_autocast_cache_enabled()
    # Autograd on a fake tensor still asks its device for a stream, and ends the process if there is none.
    if device.type != "cpu" and not getattr(getattr(torch, device.type, None), "is_available", bool)():
        raise TraceError(
            f"PyTorch cannot trace a backward pass for {device} without such a device. Trace on a machine "
            "that has one, of any size, or leave device= out to plan for the CPU's kernels."
        )
    origins, outline = Origins(call.source.module, call.model, device), Outline()

    def step(*inputs: torch.Tensor) -> list[Any]:
        # The tracer turns this off, which changes the rounding for a weight that is used twice.
        torch.set_autocast_cache_enabled(caches_casts)
        origins.mark_new_nodes()
        return _run_step(call, inputs, origins, outline, call.source.loss if loss_only else None)

    kernels = traceable_kernels(
        is_recurrent=bool(call.source.recurrent),
        has_dropout=any(type(x) is float and x > 0 for node in call.source.recurrent for x in node.args),
        interpolates_whole=keeps_kernels or device.type != "cpu",  # saved plans for the CPU name its parts
    )
    unseen = Modes(Modes.now().function).in_force()  # a caller's modes are not to meet the stand-ins
    try:
        with TRACING_LOCK, unseen, kernels, sizes.mode, torch.autograd.set_multithreading_enabled(False):
            placed = [(x.dtype, device if x.is_meta else x.device) for x in call.tensors]
            module = pure_graph(step, [sizes.stand_in(i, *x) for i, x in enumerate(placed)], DECOMPOSITIONS)
    except RematError:
        raise
    except Exception as error:
        raise origins.site.untraceable(error) from error
    finally:
        torch.clear_autocast_cache()
    return Joint(module, outline, call, sizes)


def _run_step(call: Call, inputs: Sequence[Any], origins: Origins, outline: Outline, loss: int | None) -> Any:
    """Returns the results, the inputs as the model left them, the arriving gradients and the inputs'."""
    sources = [x.detach().requires_grad_(y.requires_grad) for x, y in zip(inputs, call.tensors, strict=True)]
    # A copy takes the model's in-place changes; those that take none are removed afterwards.
    is_weight = [isinstance(x, torch.nn.Parameter) for x in call.tensors]
    copies = [x if is_weight[i] else x.clone() for i, x in enumerate(sources)]
    returned = origins.run(*call.arguments(copies), initial_env=dict(call.items))
    results = [x for x in returned if isinstance(x, torch.Tensor)]
    roots = {i: x for i, x in enumerate(results) if x.requires_grad and (loss is None or x is returned[loss])}
    if not roots:
        raise Refusal(NOTHING_TO_TRAIN)
    wanted = {i: x for i, x in enumerate(sources) if x.requires_grad}
    outline.numbers = {i: x for i, x in enumerate(returned) if not isinstance(x, torch.Tensor)}
    outline.differentiable = [x.requires_grad for x in results]
    outline.roots, outline.wanted, versions = [*roots], [*wanted], [*map(version_of, copies)]
    tangents = [torch.empty_like(x, memory_format=torch.contiguous_format) for x in roots.values()]
    with torch.autocast(call.device.type, enabled=False):
        gradients = torch.autograd.grad([*roots.values()], [*wanted.values()], tangents, allow_unused=True)
    for position, x in enumerate(copies):
        if version_of(x) != versions[position]:
            problem = f"the backward pass changes {call.name_of(position)}, as a hook or checkpointing may"
            raise origins.site.refusal(problem, "Change it in the forward pass alone")
    return [*results, *copies, *tangents, *gradients]
