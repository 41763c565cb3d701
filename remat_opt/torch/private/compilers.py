"""Dynamo's settings and errors, and Inductor's entry for a graph. Each takes seconds to import."""

import functools
import logging
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import fx

_LEVELS = ("debug", "info", "warning", "error", "exception", "critical", "log")
_MOST_KINDS_OF_A_PIECE = 64  # its code serves every dtype and number of axes
_ADDED_BY_TRANSFORMERS = ("warning_once", "info_once", "warning_advice")


def dynamo_settings(most_traces: int) -> AbstractContextManager[None]:
    """Dynamo has no public settings. A release that lacks one of these goes without it."""
    from torch._dynamo import config

    methods = {getattr(logging.Logger, name, print) for name in _LEVELS + _ADDED_BY_TRANSFORMERS}
    messages = {print, warnings.warn, *methods, *(getattr(logging, name) for name in _LEVELS)}
    settings = {
        "recompile_limit": most_traces,
        "skip_nnmodule_hook_guards": False,  # or a hook that is added later would not run
        "specialize_float": True,
        "enable_dynamo_decompositions": False,  # they round differently
        "ignore_logger_methods": messages | config.ignore_logger_methods,
        "suppress_errors": False,
        "verbose": True,  # which keeps the traceback that `refusal_in` reads
        "allow_rnn": True,
        "trace_autograd_ops": True,  # for a gradient that the model takes itself
    }
    return config.patch({name: value for name, value in settings.items() if hasattr(config, name)})


@functools.cache
def _settings(*pairs: tuple[str, Any]) -> Callable[[], Any]:
    """`config.patch` takes ten times as long, and these are for every call."""
    from torch._dynamo import config
    from torch._functorch import config as joint
    from torch.fx.experimental import _config as shapes

    known = {name: value for name, value in pairs if hasattr(config, name)}
    # Or two sizes that happen to be equal would be taken for one, and a new length would compile again.
    patches: Any = config._make_closure_patcher(**known), shapes._make_closure_patcher(use_duck_shape=False)

    # Or a backward kernel would write over what was saved for it, which a rerun may still read.
    patches += (joint._make_closure_patcher(donated_buffer=False),)

    @contextmanager
    def in_force() -> Iterator[None]:
        undo = [patch() for patch in patches]
        try:
            yield
        finally:
            for each in undo:
                each()

    return in_force


def block_settings(most_captures: int) -> AbstractContextManager[None]:
    return _settings(
        ("recompile_limit", most_captures),
        ("skip_nnmodule_hook_guards", False),  # or a hook that is added later would not run
        ("specialize_float", True),
        ("enable_dynamo_decompositions", False),
        ("capture_autograd_function", False),  # the tape knows one by its class
    )()


def piece_settings() -> AbstractContextManager[None]:
    return _settings(("recompile_limit", _MOST_KINDS_OF_A_PIECE), ("specialize_float", False))()


def fixed_size(size: Any) -> int | None:
    """None for one that is still symbolic. Asking the public way would fix it."""
    formula = size if isinstance(size, int) else size.node.expr
    return int(formula) if isinstance(formula, int) or formula.is_number else None


def require_size(tensor: torch.Tensor, axis: int, size: int) -> None:
    torch._check(tensor.size(axis) == size)


def lacks_compiler(error: BaseException) -> bool:
    return "InvalidCxxCompiler" in str(error) or type(error).__name__ == "InvalidCxxCompiler"


def captured_objects() -> tuple[list[Any], bool]:
    """In a backend: the Python objects that the code has reached, and whether it changes any of them."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    effects = InstructionTranslator.current_tx().output.side_effects
    changed = (x for x in effects._get_modified_vars() if "Existing" in type(x.mutation_type).__name__)
    # Transformers sets context variables for the length of a call, and puts their old values back.
    kinds = {type(vars(x).get("value")).__name__ for x in changed}
    return list(effects.keepalive), bool(kinds - {"CompileableContextVar"})


def backend_name() -> str:
    """Of the `torch.compile` that is tracing the caller."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    return str(InstructionTranslator.current_tx().output.compiler_fn._compiler_name)


backend_name._dynamo_marked_constant = True  # type: ignore[attr-defined]  # the public way imports Dynamo


def refusal_in(error: Exception) -> tuple[list[str], list[tuple[str, int]]] | None:
    """Where the error is Dynamo's: the ids of the modules and the lines that it was in, outermost first."""
    from torch._dynamo.exc import TorchDynamoException

    if not isinstance(error, TorchDynamoException):
        return None
    owners: Any = (frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__))
    stacks = [x.nn_module_stack for x in owners if type(x).__name__.endswith("InstructionTranslator")]
    frames = getattr(error, "real_stack", None) or ()
    return list(stacks[-1] if stacks else ()), [(x.filename, x.lineno) for x in frames]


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
