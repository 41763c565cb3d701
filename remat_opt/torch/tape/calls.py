"""The distinct calls of operators, each with its cost."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from remat_opt.core.graph.roofline import LAUNCH_SECONDS
from remat_opt.errors import TraceError
from remat_opt.torch.costs import Cost, CostTable, Kernel, estimate, measure
from remat_opt.torch.generators import STATE_BYTES
from remat_opt.torch.measuring import Meter
from remat_opt.torch.tape.operators import Operator, operator_of
from remat_opt.torch.tape.signatures import Signature
from remat_opt.torch.tensors import Layout

_MOST_CALLS = 50_000


class Call:
    """An operator with the layouts and values of its arguments.

    `need` is what it may allocate: a generous figure, or infinity, until its cost is settled.
    """

    __slots__ = (
        "is_scaled",
        "is_settled",
        "is_single",
        "kernel",
        "made",
        "need",
        "operator",
        "positions",
        "results",
        "seconds",
        "signature",
        "workspace",
    )

    def __init__(self, operator: Operator, kernel: Kernel | None, table: CostTable | None) -> None:
        self.operator, self.kernel = operator, kernel
        self.results: list[Layout] = []  # of the new tensors that it returns
        self.positions: list[int] = []  # of those among all that it returns
        self.is_single = False  # it returns one tensor, in no tuple
        self.made = self.workspace = 0
        self.seconds, self.is_settled = LAUNCH_SECONDS, False
        self.is_scaled = False  # its cost is from a measurement at other sizes
        self.need: float = math.inf
        arguments = [*kernel.args, *kernel.kwargs.items()] if kernel else []
        self.signature = Signature.of(str(operator.func), arguments)
        if table is not None and kernel is not None:
            self.need = self.signature.most_bytes(table.family(self.signature.family)) + self._state_bytes

    @property
    def _state_bytes(self) -> int:
        return STATE_BYTES if self.operator.is_random or self.operator.is_custom else 0

    @property
    def footprint(self) -> int:
        """The bytes of its arguments and results."""
        sizes = [self.made]
        if self.kernel is not None:
            self.kernel.mapped(lambda x: sizes.append(x.extent * x.dtype.itemsize))
        return sum(sizes)

    def settle(self, cost: Cost) -> None:
        self.seconds, self.workspace = cost.seconds, cost.workspace + self._state_bytes
        self.need, self.is_settled = self.made + self.workspace, True

    def estimated(self) -> Cost:
        if self.kernel is None or not self.results:
            return Cost(LAUNCH_SECONDS, 0, [])
        results = [torch.empty(x.shape, dtype=x.dtype, device="meta") for x in self.results]
        return estimate(self.kernel, results if len(results) > 1 else results[0])


class Calls:
    """`table` is None where costs are estimated."""

    def __init__(self, table: CostTable | None) -> None:
        self.table = table
        self.known: dict[Any, Call] = {}
        self.gradients: dict[Any, Any] = {}  # the same, for the nodes of the backward pass
        self.is_exact = True  # no cost is scaled in the first step, since most training has only that size
        self.caller_changes_results = False  # in place, so that a rerun cannot start from them
        self.unrepeatable: set[Operator] = set()  # a rerun gave another result

    def add(self, key: Any, operator: Operator, kernel: Kernel | None) -> Call:
        if len(self.known) > _MOST_CALLS:
            self.known.clear()
            self.gradients.clear()
        call = self.known[key] = Call(operator, kernel, self.table)
        return call

    def blank(self, call: Call) -> Call:
        """An allocation of the same size, which reads nothing."""
        blank = self.known.get(call) or self.add(
            call, operator_of(torch.ops.aten.empty_strided.default), None
        )
        blank.made = call.made
        return blank

    def forget_scaled(self, calls: Iterable[Call]) -> None:
        """The next pricing measures them, and the nodes of the backward pass, at their own sizes."""
        for call in calls:
            if call.is_scaled:
                call.is_settled = call.is_scaled = False
        self.gradients.clear()
        self.is_exact = True

    def unmeasured(self, calls: Iterable[Call]) -> list[Call]:
        """Settle the calls that need no measuring, and return the others."""
        return [call for call in dict.fromkeys(calls) if not call.is_settled and not self._settle(call)]

    def measure(self, call: Call, meter: Meter, weights: Iterable[torch.UntypedStorage | None]) -> None:
        """`weights` has the storage of each tensor argument that need not be made up."""
        if not self._settle(call):  # one measured just now may be near enough
            assert self.table is not None
            assert call.kernel is not None
            storages = iter(weights)
            real = call.kernel.mapped(lambda x: x if (storage := next(storages)) is None else x.view(storage))
            try:
                cost = measure(Kernel(call.kernel.func, *real), meter)
            except TraceError:  # it refuses made-up values, as a factorisation may
                cost = call.estimated()._replace(workspace=call.footprint, sizes=[call.made])
            # The size of some results depends on the values.
            cost = cost._replace(sizes=[max(sum(cost.sizes) * bool(call.results), call.made)])
            self.table.add(call.signature.family, call.signature.dimensions, cost)
            call.settle(cost)

    def _settle(self, call: Call) -> bool:
        if self.table is None or call.kernel is None:
            cost: Cost | None = call.estimated()
        else:
            family = self.table.family(call.signature.family)
            cost = call.signature.scaled(family, exact=self.is_exact)
            call.is_scaled = cost is not None and call.signature.dimensions not in family
        if cost is not None:
            call.settle(cost)
        return cost is not None
