"""Following the user's code while it is traced, to learn what it reads and what it changes."""

import dis
import gc
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any, NamedTuple, NoReturn

import torch
from torch._subclasses.fake_tensor import is_fake
from torch.nn.utils import parametrize

from remat_opt.errors import TraceError
from remat_opt.torch.traced import outside
from remat_opt.torch.traced.call import Call
from remat_opt.torch.traced.places import MISSING, Collection, Namespace, Place
from remat_opt.torch.traced.reach import Reach
from remat_opt.torch.traced.readings import global_generators, values_of
from remat_opt.torch.traced.recording import value_reads
from remat_opt.torch.traced.sites import callers, is_foreign, module_of
from remat_opt.torch.traced.step import Observer
from remat_opt.torch.traced.stored import stand_ins_in
from remat_opt.torch.traced.tensor_use import TensorUse

_SET_ATTRIBUTE = torch.nn.Module.__setattr__.__code__
_GLOBALS = ("LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME")


class Change(NamedTuple):
    name: str
    place: Place
    make: Callable[[], None]
    tensors: list[torch.Tensor]  # the stand-ins that it left behind


class Watch(Observer):
    """Observes one step. `changes` then lists its effects, which stay until `undo`."""

    def __init__(self, call: Call) -> None:
        super().__init__()
        self.reach = Reach(self._spy_on, self._refuse_iterator)
        self.changes: list[Change] = []
        self.arguments: list[Place] = []
        self._call, self._thread = call, threading.get_ident()
        self._spied: dict[type, Any] = {}
        self._seen: dict[int, CodeType] = {}  # by identity: equal code in two files has other globals
        self._reads: set[tuple[int, str]] = set()
        self._busy = self._reads_values = False
        self._aside: FrameType | None = None
        self._frame: tuple[FrameType | None, int | None] = (None, None)
        self._refusal: TraceError | None = None

    @contextmanager
    def observing(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Iterator[None]:
        with ExitStack() as stack:
            stack.callback(self._finish)
            self._busy = True
            self._meet_model()
            self._meet_arguments([*args, *kwargs.values()])
            use, reads = stack.enter_context(TensorUse(self._refuse_at, self._is_state)), value_reads()
            stack.callback(_restore_profiler, sys.getprofile())
            self._busy = False
            sys.setprofile(self._event)
            try:
                yield
            finally:
                self._busy = True
                self._reads_values = use.reads_values or value_reads() != reads
                if self._refusal is not None:  # even if the user's code has caught it
                    raise self._refusal

    def guard_values(self) -> None:
        """The tracer can read a number from a tensor that is no input, or from what it computes of one."""
        if self._reads_values:
            inputs = set(map(id, self._call.tensors))
            real = [(name, x) for name, x in self.reach.tensors if not is_fake(x) and not x.is_meta]
            self.reach.places += [values_of(x, name) for name, x in real if id(x) not in inputs]

    def undo(self) -> None:
        for place in reversed(self.reach.places):
            if isinstance(place, Namespace) or place.change() is not None:
                place.put(place.before)
        for cache in self.reach.caches:
            if stand_ins_in(gc.get_referents(cache)):
                cache.cache_clear()

    def _meet_model(self) -> None:
        call, reach = self._call, self.reach
        reach.places.append(global_generators())
        for layer, module in call.modules:  # the call's key covers these
            reach.keep(module._parameters, f"the parameters of {layer or 'the model'}")
            reach.keep(module._buffers, f"the buffers of {layer or 'the model'}")
        reach.keep(parametrize._cache, "the cache of parametrizations")
        reach.meet(call.model, "model")
        reach.meet(call.forward, "forward")
        reach.mention(["forward"])
        for slot in call.slots:
            self._ignore(slot.store, slot.name)
        for x in call.tensors[: call.state]:
            if type(x) in (torch.Tensor, torch.nn.Parameter) and vars(x):
                reach.meet(vars(x), "a tensor's attributes")
        for name, hooks in vars(torch.nn.modules.module).items():
            if name.startswith("_global_"):
                reach.meet(hooks, name)

    def _meet_arguments(self, values: list[Any]) -> None:
        while values:
            value = values.pop()
            if isinstance(value, Collection.KINDS):
                self.arguments.append(Collection("an argument", value, guarded=False))
                values += self.arguments[-1].before
            elif isinstance(value, tuple):
                values += value
            elif isinstance(value, str):
                self.reach.mention([value])
        self.reach.places += self.arguments

    def _is_state(self, x: torch.Tensor) -> bool:
        return any(slot.store.get(slot.name) is x for slot in self._call.slots)

    def _ignore(self, attributes: dict[str, Any], name: str) -> None:
        if (space := self.reach.namespace_of(attributes)) is not None:
            space.ignored.add(name)

    def _finish(self) -> None:
        for kind, own in reversed(self._spied.items()):
            if own is MISSING:
                type.__delattr__(kind, "__getattribute__")
            else:
                type.__setattr__(kind, "__getattribute__", own)
        self._frame = None, None
        self.changes = [
            Change(name, place, place.replay(), stand_ins_in(place.added()))
            for place in self.reach.places
            if (name := place.change()) is not None
        ]

    def _spy_on(self, kind: Any) -> bool:
        """Have a class report which attributes are read, since the others may change at every step."""
        if kind in self._spied:
            return True
        own, lookup, instances = (
            vars(kind).get("__getattribute__", MISSING),
            kind.__getattribute__,
            self.reach.instances,
        )

        def spy(instance: Any, name: str) -> Any:
            if not self._busy and (id(instance), name) not in self._reads and id(instance) in instances:
                self._attribute(instance, name, sys._getframe(1))
            return lookup(instance, name)

        try:
            type.__setattr__(kind, "__getattribute__", spy)
        except TypeError:  # a built-in class
            return False
        self._spied[kind] = own
        return True

    def _attribute(self, instance: Any, name: str, frame: FrameType) -> None:
        if threading.get_ident() != self._thread:
            return
        if name == "__dict__":
            # An attribute lookup, or PyTorch, takes single entries from it.
            reader = next(each for each in callers(frame) if module_of(each) != __name__)
            if module_of(reader).startswith(("torch.", "remat_opt.")) or (
                reader.f_code.co_name in ("__getattr__", "__getattribute__")
                and issubclass(type(instance), torch.nn.Module)
            ):
                return
        self._reads.add((id(instance), name))
        self._noting(frame, None, self.reach.attribute, instance, name)

    def _noting(self, frame: FrameType, line: int | None, note: Callable[..., None], *args: Any) -> None:
        profiler, self._busy, self._frame = sys.getprofile(), True, (frame, line)
        sys.setprofile(None)
        try:
            note(*args)
        finally:
            self._busy = False
            sys.setprofile(profiler)

    def _event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._busy:
            return
        if self._aside is not None:  # neither a module's loading nor the garbage collector is the model
            if event == "return" and frame is self._aside:
                self._aside = None
        elif event == "call":
            code = frame.f_code
            if code is _SET_ATTRIBUTE:
                self._setting(frame)
            elif code.co_name == "_find_and_load" or any(
                code is getattr(x, "__code__", None) for x in gc.callbacks
            ):
                self._aside = frame
            elif id(code) not in self._seen or id(code) in self.reach.waiting:
                self._entering(frame)
        elif event == "c_call" and getattr(argument, "__name__", None) in outside.NAMES:
            self._calling(argument, frame)

    def _setting(self, frame: FrameType) -> None:
        """PyTorch derives attributes anew for each call, as the older `weight_norm` does its weight."""
        setter = next(each for each in callers(frame) if each.f_code.co_name != "__setattr__")
        attributes, name = vars(frame.f_locals["self"]), frame.f_locals["name"]
        self.reach.assigned.add(name)
        if module_of(setter).startswith(("torch.nn.utils.", "torch.nn.modules.rnn")):
            self.derived.add((id(attributes), name))
            self._ignore(attributes, name)

    def _entering(self, frame: FrameType) -> None:
        code, module, reach = frame.f_code, module_of(frame), self.reach
        self._seen[id(code)] = code
        if is_foreign(module) and not module.startswith("torch.nn."):
            return
        names = _names_in(code)
        reach.assigned.update(names.assigned)
        self._noting(frame, None, reach.mention, names.mentioned)
        for name, line in names.variables.items():
            self._noting(frame, line, reach.variable, frame.f_globals, name)
        for name, meet in reach.closures(code):
            self._noting(frame, names.cells.get(name), meet)
        if "globals" in names.variables:
            self._noting(frame, None, reach.all_variables, frame.f_globals)
        for name in names.imports:
            for candidate in (name, name.partition(".")[0], f"{frame.f_globals.get('__package__')}.{name}"):
                self._noting(frame, None, reach.meet, sys.modules.get(candidate.rstrip(".")), name)

    def _calling(self, function: Any, frame: FrameType) -> None:
        if (objection := outside.objection(function, frame)) is not None:
            self._refuse_at(frame, *objection)

    def _refuse_at(self, frame: FrameType, problem: str, remedy: str) -> NoReturn:
        self._frame = frame, None
        self._refuse(problem, remedy)

    def _refuse_iterator(self, name: str) -> None:
        self._refuse(
            f"the code uses the iterator {name}, which a plan would not advance", "Pass its values as tensors"
        )

    def _refuse(self, problem: str, remedy: str) -> NoReturn:
        self._refusal = self._refusal or self._call.sites.at(*self._frame).refusal(problem, remedy)
        raise self._refusal


class _Names(NamedTuple):
    mentioned: list[str]
    variables: dict[str, int | None]  # the globals, each with the first line that uses it
    cells: dict[str, int | None]
    imports: list[str]
    assigned: list[str]


def _names_in(code: CodeType) -> _Names:
    names = _Names([*code.co_names, *(x for x in code.co_consts if isinstance(x, str))], {}, {}, [], [])
    for instruction in dis.get_instructions(code):
        line = instruction.positions.lineno if instruction.positions else None
        if instruction.opname in _GLOBALS:
            names.variables.setdefault(instruction.argval, line)
        elif instruction.opname.endswith("_DEREF"):
            names.cells.setdefault(instruction.argval, line)
        elif instruction.opname == "STORE_ATTR":
            names.assigned.append(instruction.argval)
        elif instruction.opname == "IMPORT_NAME":
            names.imports.append(instruction.argval)
    return names


def _restore_profiler(profiler: Any) -> None:
    if profiler is None or callable(profiler):
        sys.setprofile(profiler)
    else:  # cProfile's, which installs itself
        profiler.enable()
