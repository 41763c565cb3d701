"""One call of the model: its recording, and what autograd asks of it afterwards."""

import weakref
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch

from remat_opt.torch.splitting import gradient_target
from remat_opt.torch.tape.autograd_graph import AutogradGraph
from remat_opt.torch.tape.backward import Backward, Predictor
from remat_opt.torch.tape.calls import Calls
from remat_opt.torch.tape.cells import GIVEN, Cell, Packed, Saved, owned, saved_size, saving_node
from remat_opt.torch.tape.directions import Directions
from remat_opt.torch.tape.follower import Follower
from remat_opt.torch.tape.members import Members, leaves_of
from remat_opt.torch.tape.operators import unseen_by_dynamo
from remat_opt.torch.tape.pricing import Pricer
from remat_opt.torch.tape.rebuilding import Rebuilder
from remat_opt.torch.tape.recorder import Recorder
from remat_opt.torch.tape.tape import Tape

_MEASURING_ROOM = 3  # times the tensors of the call


class Unpacker:
    """All that saved tensors hold of their step. `restore` changes as the step goes on."""

    def __init__(self) -> None:
        self.restore: Any = None
        self.lend: Any = None
        self.on_first_use: Callable[[], None] | None = None
        self.makes_up = False  # a node is being measured
        self._made_up: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()

    def unpack(self, saved: Saved) -> torch.Tensor:
        if (notify := self.on_first_use) is not None:
            self.on_first_use = None
            notify()
        cell, layout = saved.cell, saved.layout
        if layout is None or (cell is None and not self.makes_up):
            return saved.tensor
        storage = saved.tensor.untyped_storage() if cell is None else cell.storage()
        if self.makes_up and (storage is None or not storage.nbytes()):  # dropped, or freed by FSDP
            known = self._made_up.get(id(saved))
            return self._made_up.setdefault(id(saved), layout.made_up()) if known is None else known
        if cell is None:
            return saved.tensor
        if storage is None:
            storage = self.restore(cell)
        elif cell.page is not None:
            cell.page.wait()  # a custom node may write to what it saved
        if self.lend is not None:
            self.lend(cell)
        with torch._C._DisableTorchDispatch():
            return layout.view(storage)


class Step:
    """`start` is autograd's count of nodes when the call began, and `top` the id of the calling frame."""

    def __init__(self, tape: Tape, calls: Calls, members: Members, start: int, top: int) -> None:
        self.tape, self.calls, self.start = tape, calls, start
        self.recorder = Recorder(tape, calls, members, top)
        self._unpacker = Unpacker()
        self._rebuilder = Rebuilder(tape.ledger, calls)
        self.packed: list[Packed] = []
        # Autograd's nodes hold this step, out of the collector's sight, so it must not hold them in turn.
        self._survivors: list[weakref.ref[torch.Tensor]] = []

    def begin(self, *, enters_mode: bool = True) -> None:
        self._unpacker.restore, self._unpacker.lend = self._restore_now, self.tape.lend
        if enters_mode:
            self.recorder.__enter__()

    @unseen_by_dynamo
    def pack(self, tensor: torch.Tensor) -> Saved:
        saved = Saved(tensor, self._unpacker, len(self.packed), saving_node())
        self.tape.pack(saved)
        cell = GIVEN if saved.cell is None else saved.cell.index
        is_latest = cell >= self.tape.entries[-1].first if self.tape.entries else False
        may_be_result = is_latest or isinstance(tensor.grad_fn, torch.autograd.function.BackwardCFunction)
        self.packed.append(Packed(saved_size(tensor), cell, saved.sequence - self.start, may_be_result))
        return saved

    def adopt(self, saved: Saved, cell: Cell | None = None) -> None:
        saved.owner = self._unpacker
        self.tape.adopt(saved, cell)

    def end(self) -> None:
        self.recorder.__exit__(None, None, None)
        self.close()

    def close(self) -> None:
        self._survivors = [weakref.ref(x) for x in self.tape.close()]
        self.tape.footprint.count_members()
        self._unpacker.restore, self._unpacker.lend = _Unplanned(self._rebuilder), None

    def _restore_now(self, cell: Cell) -> torch.UntypedStorage:
        """For a backward pass inside the forward pass. The reruns stay off the tape."""
        recorder, ledger = self.recorder, self.tape.ledger
        limit = recorder.room
        self._rebuilder.saved = {x.cell.index for x in self.saved() if x.cell is not None}
        recorder.is_paused = True
        try:
            self._rebuilder.restore(
                [cell], lambda need: ledger.reduce_to(limit - need, may_page=recorder.may_page)
            )
        finally:
            recorder.is_paused = False
        ledger.spares[cell.index] = None
        return cell.held

    def saved(self) -> list[Saved]:
        return [saved for reference in self.tape.ledger.saved if (saved := reference()) is not None]

    def autograd_graph(self, returned: Any, *, loss_only: bool) -> AutogradGraph:
        results = [gradient_target(x) for x in leaves_of(returned) if isinstance(x, torch.Tensor)]
        loss = returned.get("loss") if loss_only and isinstance(returned, Mapping) else None
        survivors = [*results, *(x for survivor in self._survivors if (x := owned(survivor())) is not None)]
        return AutogradGraph(self.start, [loss] if isinstance(loss, torch.Tensor) else results, survivors)

    def key(self, graph: AutogradGraph) -> tuple[Any, ...]:
        """Equal for steps that have the same `Graph`."""
        tape, start = self.tape, self.start
        saved = tuple([(x.sequence - start, x.cell.index) for x in self.saved() if x.cell is not None])
        totals = tape.footprint.total, tape.footprint.gradients, tape.copies
        return tuple(tape.entries), tuple(tape.sizes), tuple(tape.ledger.releases), saved, graph.key(), totals

    def predict(
        self, graph: AutogradGraph, capacity: float, *, adds_to_existing: bool, hooks_free: bool
    ) -> Backward:
        """Price the step, and measure what is new in it within `capacity`."""
        ledger = self.tape.ledger

        def make_room(size: int) -> None:
            ledger.reduce_to(capacity - _MEASURING_ROOM * size, may_page=False)

        self._unpacker.makes_up = True
        try:
            with Pricer(self.calls, ledger.device, make_room) as pricer:
                pricer.may_run_nodes = not self.recorder.saw_other_hooks  # unpacking would run their code
                pricer.settle(self.recorder.examples)
                return Predictor(
                    self.tape, graph, pricer.price, adds_to_existing=adds_to_existing, hooks_free=hooks_free
                ).predict(self.saved())
        finally:
            self._unpacker.makes_up = False

    def has_seen(self, backward: Backward) -> bool:
        """Whether a node that `backward` could only guess at has since been seen running."""
        table = self.calls.table
        signatures = (point.unknown.signature for point in backward.points if point.unknown is not None)
        return table is not None and any(x.scaled(table.family(x.family)) for x in signatures)

    def forward_peak(self) -> int:
        """The most that the forward pass held, beyond `fixed_ram`."""
        pairs = zip(self.tape.usage, self.tape.entries, strict=True)
        return max((used + (entry.call.workspace if entry.call else 0) for used, entry in pairs), default=0)

    def follow(self, directions: Directions, capacity: int, graph: AutogradGraph) -> None:
        self._follower(directions, capacity).attach(graph)

    def follow_late(self, directions: Directions, capacity: int) -> None:
        """Autograd's graph is out of reach until the backward pass unpacks something."""
        self._unpacker.on_first_use = partial(self._follower(directions, capacity).attach_late, self.start)

    def _follower(self, directions: Directions, capacity: int) -> Follower:
        self.tape.undo.clear()
        follower = Follower(self.tape.ledger, self.calls, self.tape.footprint, directions, capacity)
        self._unpacker.restore = follower.restore
        follower.begin()
        return follower


class _Unplanned:
    """Serves a step that got no plan, as after an error."""

    def __init__(self, rebuilder: Rebuilder) -> None:
        self._rebuilder = rebuilder

    def __call__(self, cell: Cell) -> torch.UntypedStorage:
        self._rebuilder.restore([cell], lambda _: None)
        return cell.held
