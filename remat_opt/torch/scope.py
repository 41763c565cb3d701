"""A stretch of the program in which steps begin by themselves: a `budget` block, or a wrapper's method.

A step usually ends with the call of its model. An *open* one goes on until a backward pass or the scope's
end, so that one plan covers several models and the code between them.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from remat_opt.torch.activity import activity, entering, resume, set_aside
from remat_opt.torch.call_rules import BACKWARD_PASSES, is_lookup
from remat_opt.torch.private import autograd, modes
from remat_opt.torch.private.checkpoints import is_checkpointing
from remat_opt.torch.private.modes import Lingering, linger, take_out, unseen_by_dynamo
from remat_opt.torch.private.tensors import whole_of
from remat_opt.torch.runner import Runner, uncompiled
from remat_opt.torch.tape.checkpointing import Checkpoints, in_place_of_checkpoints
from remat_opt.torch.tape.executor import AGAIN, TapeFailure
from remat_opt.torch.tape.step import Step
from remat_opt.torch.tape.watcher import Watcher
from remat_opt.torch.tensors import flat, leaves_of, plain_tensors, tensors_in
from remat_opt.torch.traced.call import Request

_HEAVY_LOSS = 0.25  # of a step; code that makes more after the model's call is planned with it


class Scope(Lingering):
    """`model` is the wrapper, if there is one. In one that `opens`, every step is open."""

    height = 1  # over the watchers, which it sets aside as it opens a step

    def __init__(
        self, runner: Runner, model: torch.nn.Module | None, *, opens: bool, ends_with_step: bool = False
    ) -> None:
        super().__init__()
        self.runner, self._model, self._tape = runner, model, runner.tape
        self._opens, self._ends_with_step = opens or not runner.tape.limits.is_absolute, ends_with_step
        self._step: Step | None = None
        self._aside: list[Watcher] = []  # while a step is open, which counts for itself
        self._first: int | None = None  # the id of the module that began the open step
        self._calls = self._slots = 0  # of modules in that step, and its slots when the last returned
        self._exit = ExitStack()
        self.is_repeatable = True  # all that has happened in it belongs to the open step
        self.opens_at_once = False  # at any call, and not only at one on a weight

    @property
    def is_open(self) -> bool:
        return self._step is not None

    def begin(self, *contexts: AbstractContextManager[Any]) -> None:
        """The `contexts` last as long as it does."""
        if activity.scope is not None:
            activity.scope.end() if activity.scope._ends_with_step else activity.scope._abandon()
        outer, activity.scope, outside = activity.scope, self, self._tape.outside
        others = set_aside() if outer is not None else []
        self._exit.callback(linger, others)
        self._exit.callback(setattr, activity, "scope", outer)
        for context in (*contexts, autograd.intercepting(self._apply), in_place_of_checkpoints(None)):
            self._exit.enter_context(context)
        watchers = [x for x in take_out(Watcher) if x.outside is not outside]
        if outside.counts:
            watchers.append(Watcher(outside, lambda: not self.is_over or outside.needs_watching()))
        linger([*watchers, self])

    def end(self) -> None:
        try:
            resume()
            self._abandon()
        finally:
            self.is_over = True
            self._exit.close()
            self.runner.watch()
            modes.leave(self)

    def finish(self, returned: Any, *, may_retry: bool) -> bool:
        """End the open step, of which these are the results. False if it was taken back, to be run again."""
        step = self._step
        return (
            step is None
            or self._close(partial(self._tape.finish, step, lambda: returned, may_retry=may_retry))
            is not AGAIN
        )

    def run(self, request: Request, backend: str | None = None, *, is_trained: bool | None = None) -> Any:
        """A call of a module, or of something wrapped."""
        resume()
        runner, (own_code, inner) = self.runner, uncompiled(request)
        is_trained = torch.is_grad_enabled() if is_trained is None else is_trained
        if is_trained:
            runner.note_backend(backend or inner)
        self._drop_if_stale()
        if self._model is None and self._step is not None and not self._calls:
            is_fed = any(x.requires_grad for x in tensors_in(request[2:]))
            if not (is_fed and self._step.follower.saved):  # it was a look at a weight, as for a log
                self._abandon()
        if self._model is None and self._step is None and self._tape.outside.counts:
            self._count_arguments(request)
        may_open = self._step is None and is_trained and not runner.needs_trace
        if may_open and (self._opens or self._goes_on(request.model)):
            self._open(request.forward, leaves_of(request[2:]))
            self._first = id(request.model)
        if (step := self._step) is not None:
            try:
                with entering():
                    forward = self._tape.as_compiled(own_code.forward)
                    return step.inside(partial(forward, *request.args, **request.kwargs))
            finally:
                self._calls, self._slots = self._calls + 1, len(step.table.sizes)
        runner.last_called = id(request.model) if is_trained else runner.last_called
        self.is_repeatable = False
        model = request.model if self._model is None else self._model
        return runner.call(request._replace(model=model), is_trained=is_trained, backend=backend)

    def open_for(self, region: Any) -> Checkpoints | None:
        """For a checkpoint outside any module. One after a step that has ended is left as it is."""
        if self._step is None and not self._tape.outside.has_a_step():
            self._open(region.func, leaves_of(region.args))
        return None if self._step is None else self._step.checkpoints

    def _count_arguments(self, request: Request) -> None:
        """Even one that is older than the block may outlive this step. A slice of one stands for no more."""
        ledger = self._tape.outside.ledger
        with modes.without_function_modes():
            given = [x for x in plain_tensors(leaves_of(request[2:])) if x.grad_fn is None]
            ledger.add(y for x in given if (y := x.untyped_storage()).nbytes() == x.nbytes)
            ledger.adopt(x.untyped_storage() for x in given)

    def _goes_on(self, module: torch.nn.Module) -> bool:
        """At first it is taken to."""
        if self._tape.outside.waiting() is not None:
            self._go_on_next_time()
            return True
        return self.runner.goes_on.get(id(module), True)

    def _go_on_next_time(self) -> None:
        if self.runner.last_called is not None:
            self.runner.goes_on[self.runner.last_called], self.runner.last_called = True, None

    def _open(self, forward: Any, leaves: Sequence[Any]) -> None:
        self._aside, self._first, self._calls = take_out(Watcher), None, 0
        with entering():
            step = self._tape.begin(self._model, forward, leaves, is_open=True)
        assert isinstance(step, Step)
        self._step, self.runner.latest, self.opens_at_once = step, self._tape, False

    def _close(self, close: Callable[[], Any]) -> Any:
        self._step, self.is_repeatable = None, False
        try:
            with entering():
                return close()
        finally:
            linger(self._aside)
            self._aside = []

    def _abandon(self) -> None:
        if self._step is not None:
            self._close(partial(self._tape.abandon, self._step))

    def _drop_if_stale(self) -> None:
        """A step whose first results have gone unused, as in a validation that left gradients on."""
        if self._step is not None and (saved := self._step.follower.saved) and saved[0]() is None:
            self._abandon()

    @unseen_by_dynamo
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if is_dynamo_compiling() or is_lookup(func) or self.is_over or not is_at_top():
            return func(*args, **kwargs)
        if func in BACKWARD_PASSES and not kwargs.get("create_graph"):
            self._before_backward(args[0])
            return func(*args, **kwargs)
        if func in BACKWARD_PASSES:
            self._calls += 1
            self._go_on_next_time()
        return self._loose(func, partial(func, *args, **kwargs), args)

    def _apply(self, function: Any, args: Any, kwargs: Any) -> Any:
        """A custom autograd function, which no mode sees."""
        call = partial(autograd.apply_as_usual, function, *args, **kwargs)
        with autograd.not_intercepted():
            return self._loose(function, call, args) if is_at_top() and not self.is_over else call()

    def _loose(self, func: Any, call: Callable[[], Any], args: Sequence[Any]) -> Any:
        """A call outside any module. One on a trained weight begins a step."""
        self._drop_if_stale()
        if self._step is None and self._ends_with_step:
            self.end()
        elif self._step is None and torch.is_grad_enabled() and not self._tape.outside.has_a_step():
            with modes.without_function_modes():
                tensors = [x for x in flat(args) if isinstance(x, torch.Tensor) and x.requires_grad]
                reads_a_weight = any(whole_of(x).is_leaf and not x.is_meta for x in tensors)
            is_initialising = getattr(func, "__module__", None) == torch.nn.init.__name__
            if (reads_a_weight and not is_initialising) or self.opens_at_once:
                self._open(func, tensors)
        if self._step is None:
            self.is_repeatable = False
            return call()
        with entering():
            return self._step.inside(call, is_module=False)

    def _before_backward(self, roots: Any) -> None:
        tape = self._tape
        if (
            self._step is None
            and tape.latest
            and tape.outside.saved_bytes > _HEAVY_LOSS * tape.latest.capacity
        ):
            self._go_on_next_time()
        elif (step := self._step) is not None and step.is_whole and self._first is not None:
            is_heavy = sum(step.table.sizes[self._slots :]) > _HEAVY_LOSS * sum(step.table.sizes)
            self.runner.goes_on.setdefault(self._first, self._calls > 1 or is_heavy)
        try:
            self.finish(tensors_in(roots), may_retry=False)
            return
        except TapeFailure as error:
            failure = error.with_traceback(None)
        finally:
            self.runner.last_called = None
            if self._ends_with_step:
                self.end()
        raise tape.error_for(failure)


def is_at_top() -> bool:
    """Not inside something of PyTorch's that runs the program's code in a way of its own."""
    is_busy = modes.is_compiling() or autograd.running_pass() >= 0 or autograd.is_transformed()
    return not (is_busy or activity.is_inside or is_checkpointing() or modes.is_exporting())
