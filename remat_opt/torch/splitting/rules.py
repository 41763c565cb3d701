"""One rule for each operator: whether it treats each row alone, and what it then does to a matrix of rows."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch

from remat_opt.torch.private.operators import CAST
from remat_opt.torch.splitting import kernels
from remat_opt.torch.splitting.operation import (
    MixesRows,
    Operation,
    as_operand,
    require,
    rows_from,
    terms_in,
    without,
)
from remat_opt.torch.splitting.terms import Symbol, Term, aten, matrices_of, matrix, rows_of, whole
from remat_opt.torch.tensors import flat

Rule = Callable[[Operation], list[Symbol]]

_NONE, _MEAN = 0, 1  # a loss's `reduction`
_MOST_PARTS = 4  # a cut that keeps a larger share of the columns is as wide as there is
_RULES: dict[str, Rule] = {}


def symbols_of(op: Operation, device: torch.device, *, starts: bool) -> list[Symbol]:
    """A product that `starts` a region is put off although its operands are all there."""
    require(
        torch.Tag.nondeterministic_seeded not in op.func.tags, Symbol not in map(type, op.kwargs.values())
    )
    require(not any(x.dtype.is_complex for x in op.results))
    if not (op.lazy or (starts and _RULES.get(op.name) is _product)):
        return op.whole(op.func, op.args.values())
    require(op.kwargs.get("device") in (None, device))
    op.kwargs = {
        x: y for x, y in op.kwargs.items() if x not in ("device", "layout", "memory_format", "pin_memory")
    }
    if op.name.startswith("new_"):
        op.kwargs |= {"dtype": op.results[0].dtype, "device": device}
        return op.whole(getattr(torch, op.name.removeprefix("new_")), [*op.args.values()][1:])
    if any(x.summed is not None for x in op.lazy):
        return _linear(op)
    if op.name not in _RULES and torch.Tag.pointwise not in op.func.tags:
        raise MixesRows
    return _RULES.get(op.name, _pointwise)(op)


def _rule_for(names: str) -> Callable[[Rule], Rule]:
    return lambda rule: _RULES.update(dict.fromkeys(names.split(), rule)) or rule


@_rule_for("_to_copy clone detach alias masked_fill where zeros_like ones_like full_like")
@_rule_for("gelu silu mish elu celu leaky_relu softplus hardswish hardsigmoid hardtanh threshold")
def _pointwise(op: Operation) -> list[Symbol]:
    shape = op.results[0].shape
    axes = (x.axis + len(shape) - len(x.shape) for x in op.lazy if x.axis is not None)
    return op.on_matrices(shape, next(axes, None))


@_rule_for("log_sigmoid_forward")
def _log_sigmoid(op: Operation) -> list[Symbol]:
    """Its second result is only for its gradient."""
    x = op.lazy[0]
    return [replace(x, term=matrix(torch.nn.functional.logsigmoid, [x.term], x.dtype, x.term.width))] * 2


@_rule_for("mse_loss smooth_l1_loss huber_loss binary_cross_entropy binary_cross_entropy_with_logits")
def _pointwise_loss(op: Operation) -> list[Symbol]:
    reduction, results, shape = op.args["reduction"], op.results, op.args["self"].shape
    op.args["reduction"], op.results = _NONE, [replace(results[0], shape=shape)]
    (losses,), op.results = _pointwise(op), results
    divisor = float(math.prod(shape)) if reduction == _MEAN else None
    return [losses if reduction == _NONE else op.summed(losses, divisor)]


def _is_across(x: Symbol, dims: Any) -> bool:
    """Whether they are its columns and nothing else."""
    dim, *others = [dim % len(x.shape) for dim in flat(dims) if dim is not None and x.shape] or [None]
    return dim is not None and not others and (x.axis == dim or x.term.width == x.shape[dim] == 1)


@_rule_for("_softmax _log_softmax _safe_softmax logsumexp amax amin max min argmax argmin any all prod")
@_rule_for("var std var_mean linalg_vector_norm topk sort cumsum gather scatter cat glu")
def _along_columns(op: Operation) -> list[Symbol]:
    x, dims = op.lazy[0], op.args.get("dim")
    if x is op.args.get("self") and dims in (1, -1, [1], [-1]):
        x = op.args["self"] = _turned(x)
    require(_is_across(x, dims))
    axis = flat(dims)[0] % len(x.shape)
    require(*(without(y.shape, axis) == without(x.shape, axis) for y in op.symbols))  # none broadcasts
    return op.on_matrices(x.shape, axis, dim=[1] if isinstance(dims, list) else 1, keepdim=True)


def _turned(x: Symbol) -> Symbol:
    """A transposed product is a product too, as in the second half of a contrastive loss."""
    if x.axis != 0 or len(x.shape) != 2:
        return x
    (count, width), new = x.shape, dict[Term, Term]()
    for term in (y for y in matrices_of([x.term]) if y.func is not rows_of):
        if term.func is kernels.product:
            rows, weight, bias, is_turned, dtype = term.args
            require(rows.func is rows_of, bias is None, width > 1)
            others = rows_from(torch.t if is_turned else rows_of, [weight], weight.dtype, count, rows.width)
            new[term] = matrix(term.func, (others, rows.args[0], None, False, dtype), dtype, width)
        else:
            require(term.func is CAST or torch.Tag.pointwise in getattr(term.func, "tags", ()))
            require(*(y in new if y.width else math.prod(y.shape) == 1 for y in term.sources))
            new[term] = term.with_sources(new, width)
    return replace(x, term=new[x.term], axis=1)


@_rule_for("sum mean")
def _sum(op: Operation) -> list[Symbol]:
    x, dims = op.lazy[0], op.args.get("dim")
    if dims and len(dims) < len(x.shape):
        return _along_columns(op)
    return [op.summed(x, float(math.prod(x.shape)) if op.name == "mean" else None)]


def _linear(op: Operation) -> list[Symbol]:
    """Arithmetic on sums over the rows, which is done to each row instead."""
    x, result = op.lazy[0], op.results[0]
    require(x.summed, not result.shape, result.dtype.is_floating_point, "rounding_mode" not in op.kwargs)
    if op.func is CAST:
        return [replace(x, dtype=result.dtype)]
    is_scaled = op.name in ("mul", "neg", "detach", "clone") or (op.name == "div" and op.args["self"] is x)
    require(is_scaled if len(op.lazy) == 1 else op.name in ("add", "sub") and op.lazy[1].summed == x.summed)
    dtype = torch.promote_types(kernels.exact(result.dtype), x.term.dtype)
    args = (float(y) if type(y) is int else y for y in terms_in(op.args.values()))
    cast = [y.cast(dtype) if isinstance(y, Term) and y.width and y.dtype != dtype else y for y in args]
    return [replace(x, term=matrix(op.func, cast, dtype, 1, **op.kwargs), dtype=result.dtype)]


@_rule_for("nll_loss_forward nll_loss2d_forward")
def _label_loss(op: Operation) -> list[Symbol]:
    x, labels, weight, reduction, ignored = op.args.values()
    require(op.lazy == [x], (x := _turned(x)).axis == 1)
    column = as_operand(replace(labels, shape=(labels.shape[0], 1, *labels.shape[1:])), x.shape, 1)
    options = weight and weight.term, ignored
    losses = Symbol(matrix(kernels.label_loss, (x.term, column, *options), x.dtype, 1), labels.shape, x.dtype)
    counted = whole(kernels.counted, (labels.term, *options), kernels.exact(x.dtype), ())
    losses = losses if reduction == _NONE else op.summed(losses, counted if reduction == _MEAN else None)
    return [losses, Symbol(counted, (), x.dtype)]


@_rule_for("native_layer_norm _fused_rms_norm")
def _normalisation(op: Operation) -> list[Symbol]:
    x = op.args["input"]
    require(op.lazy == [x], len(op.args["normalized_shape"]) == 1, _is_across(x, -1))
    weights = {name: y.term for name, y in op.args.items() if type(y) is Symbol and y is not x}
    return op.on_matrices(x.shape, len(x.shape) - 1, **weights)


@_rule_for("mm addmm")
def _product(op: Operation) -> list[Symbol]:
    *bias, x, weight = op.symbols
    rows, term, is_turned, dtype = as_operand(x, x.shape, 1), weight.term, True, op.results[0].dtype
    require(op.lazy in ([], [x]), rows.width, weight.shape[1], weight.dtype == dtype, dtype.is_floating_point)
    require(*(y.shape == weight.shape[1:] for y in bias), *(y == 1 for y in op.kwargs.values()))
    # It takes the weight as that is stored, so that the gradient is summed in that form.
    while term.func is aten.t.default or (term.func is CAST and term.dtype == dtype and term.requires_grad):
        term, is_turned = term.args[0], is_turned != (term.func is aten.t.default)
    term = matrix(
        kernels.product, (rows, term, *terms_in(bias or [None]), is_turned, dtype), dtype, weight.shape[1]
    )
    require(term.is_narrow or not rows.is_narrow)  # or it begins another region
    return [Symbol(term, op.results[0].shape, dtype, 1 if term.width > 1 else None)]


@_rule_for("view _unsafe_view squeeze unsqueeze expand")
def _reshape(op: Operation) -> list[Symbol]:
    x, shape = op.lazy[0], op.results[0].shape
    is_column = x.axis is None and x.shape[-1:] == (1,)
    if is_column and op.name == "expand" and (*x.shape[:-1], x.term.widest) == shape:
        term = matrix(op.func, (x.term, [-1, shape[-1]]), x.dtype, shape[-1])
        return [Symbol(term, shape, x.dtype, len(shape) - 1)]
    require(math.prod(shape) == math.prod(x.shape), op.results[0].dtype == x.dtype)
    if x.axis is None:
        return [replace(x, shape=shape)]
    after = math.prod(x.shape[x.axis + 1 :])
    require(
        axes := [i for i, n in enumerate(shape) if (n, math.prod(shape[i + 1 :])) == (x.term.width, after)]
    )
    return [replace(x, shape=shape, axis=axes[-1])]


@_rule_for("t transpose permute")
def _transpose(op: Operation) -> list[Symbol]:
    x, *dims = op.args.values()
    marked = torch.empty([*range(2, len(x.shape) + 2)], device="meta")
    order = [size - 2 for size in op.func(marked, *dims).shape]
    axis, rows = None if x.axis is None else order.index(x.axis), [i for i in order if i != x.axis]
    return [replace(x, shape=op.results[0].shape, axis=axis)] if rows == sorted(rows) else op.on_rows(axis)


@_rule_for("slice select split split_with_sizes unbind index_select")
def _cut(op: Operation) -> list[Symbol]:
    require((x := op.args["self"]).shape, op.lazy == [x])
    dim, is_dropped = op.args["dim"] % len(x.shape), len(op.results[0].shape) < len(x.shape)
    if not _is_across(x, dim):
        return op.on_rows(x.axis and x.axis - (is_dropped and dim < x.axis))
    require(op.name not in ("unbind", "index_select"))
    if op.name == "select":
        op.func, start = aten.slice.Tensor, op.args.pop("index") % x.term.width
        op.args |= {"start": start, "end": start + 1}
    parts = op.on_matrices(x.shape, dim, dim=1)
    for part in (y.term for y in parts if _MOST_PARTS * y.term.width >= x.term.widest):
        part.widest = part.width
    return parts


@_rule_for("diagonal diagonal_copy")
def _diagonal(op: Operation) -> list[Symbol]:
    x, shape = op.lazy[0], op.results[0].shape
    require(x.shape == 2 * shape, x.axis is not None, not op.args["offset"])
    first = next(y.args[0] for y in matrices_of([x.term]) if y.func is rows_of)
    columns = rows_from(kernels.row_numbers, (first, (*shape, 1)), torch.int64, shape[0], 1)
    return [Symbol(matrix(kernels.picked, (x.term, columns), x.dtype, 1), shape, x.dtype)]


@_rule_for("index")
def _index(op: Operation) -> list[Symbol]:
    (x, indices), shape = op.args.values(), op.results[0].shape
    require(op.lazy == [x], x.axis in (None, len(x.shape) - 1))
    if x.axis is None or len(indices) <= x.axis:
        return op.on_rows(x.axis and len(shape) - 1)
    # One column of each row that it picks, as in logits[range(n), labels].
    require(*indices, 0 < math.prod(shape) <= x.rows)
    last = indices[-1]
    op.args["indices"] = [*indices[:-1], whole(torch.zeros_like, [last.term], last.dtype, last.shape)]
    args = op.on_rows(None)[0].term, as_operand(last, shape, None)
    return [Symbol(matrix(kernels.picked, args, x.dtype, 1), shape, x.dtype)]
