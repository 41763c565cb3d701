"""Dynamo's settings and errors, and Inductor's entry for a graph of operators. Each takes a second to import."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import fx


def dynamo_settings(*, most_traces: int, allows_recurrent: bool) -> AbstractContextManager[None]:
    """By default it guards no module's hooks, and passes a float that has changed as a tensor."""
    from torch._dynamo import config

    return config.patch(
        recompile_limit=most_traces,
        allow_rnn=allows_recurrent,
        skip_nnmodule_hook_guards=False,
        specialize_float=True,
        suppress_errors=False,
    )


def refusal_in(error: Exception) -> tuple[str, str | None] | None:
    """Where the error is Dynamo's: its cause, and the line of the user's code if that is known."""
    from torch._dynamo.exc import TorchDynamoException

    if not isinstance(error, TorchDynamoException):
        return None
    frames = [
        x for x in getattr(error, "real_stack", None) or () if not x.filename.startswith(torch.__path__[0])
    ]
    return str(error).strip().partition("\n")[
        0
    ], f"{frames[-1].filename}:{frames[-1].lineno}" if frames else None


def forget_traces(function: Callable[..., Any]) -> None:
    """The public `reset` would forget those of the whole process."""
    from torch._dynamo.eval_frame import remove_from_cache

    remove_from_cache(function.__code__)


def inductor_kernel(
    function: Callable[..., Sequence[Any]], examples: Callable[[], list[Any]], mode: Any
) -> Any:
    """`torch.compile` would trace again what is a graph already, and would keep its arguments alive."""
    from torch._dispatch.python import enable_python_dispatcher
    from torch._guards import TracingContext, tracing
    from torch._inductor.compile_fx import compile_fx_inner
    from torch._inductor.decomposition import select_decomp_table
    from torch._inductor.virtualized import V
    from torch.fx.experimental.proxy_tensor import make_fx

    with mode, enable_python_dispatcher():
        inputs = examples()
        module: fx.GraphModule = make_fx(function, select_decomp_table())(*inputs)
    module.graph.eliminate_dead_code()
    output = module.graph.output_node()
    output.meta["user_visible_output_idxs"] = list(range(len(output.args[0])))
    module.recompile()
    with tracing(TracingContext(mode)), V.set_fake_mode(mode):
        return compile_fx_inner(module, inputs)
