"""Calls that are a `linear` with a quantised weight. No trace sees into them, so each is named here."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch


def as_linear(
    func: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Any, Callable[[], Any], Any] | None:
    """The shape of its weight, the way to that weight's values, and its bias. None for any other call."""
    name = getattr(func, "__name__", "")
    if name not in ("MatMul4Bit", "gemm_4bit.default") or "bitsandbytes" not in func.__module__:
        return None
    library = sys.modules["bitsandbytes.functional"]
    if name == "MatMul4Bit" and len(args) == 5 and args[2] is None:
        rows, packed, _, bias, state = args
    elif name != "MatMul4Bit" and len(args) == 6:  # where nothing needs a gradient
        (rows, packed, shape, scales, block, kind), bias = args, kwargs.get("bias")
        state = library.QuantState(scales, shape, None, block, kind, rows.dtype)
        if (nested := kwargs.get("absmax_8bit")) is not None:
            inner = library.QuantState(scales, code=kwargs["absmax_code"], blocksize=256, dtype=torch.float32)
            state = library.QuantState(
                nested, shape, None, block, kind, rows.dtype, kwargs["absmax_offset"], inner
            )
    else:
        return None
    return state.shape, lambda: library.dequantize_4bit(packed.view(-1, 1), state).to(rows.dtype), bias
