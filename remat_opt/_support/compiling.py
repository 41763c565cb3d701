"""A kernel's machine code: from the cache, or else from a compiler in another process.

A thread would hold the GIL against the solve, and the program could not exit under it. The process fills the
cache even if the program ends first, and also sends the code back, in case the cache cannot be written.
"""

import contextlib
import importlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any

import numba
from numba.core import compiler, compiler_lock, registry, serialize

from remat_opt._support import kernel_cache
from remat_opt._support.checked import checksummed, verified
from remat_opt._support.jit import CALLEES, KERNEL_OPTIONS

_CONTEXT = registry.cpu_target.target_context
_REGISTERED: set[Callable[..., Any]] = set()


class Build:
    """One kernel, for arguments of given types."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._function, self._signature = function, tuple(map(numba.typeof, arguments))
        self._key = kernel_cache.key_of(function, self._signature)
        self._compiled = _loaded(kernel_cache.load(function, self._key))
        self._process: subprocess.Popen[bytes] | None = None
        self._answer: bytes | None = None
        if self._compiled is None and not numba.config.DISABLE_JIT:
            self._start_compiler()

    @property
    def is_done(self) -> bool:
        return self._compiled is not None or self._answer is not None

    def code(self) -> Callable[..., Any] | None:
        if self._compiled is None and self._answer is not None:
            # The other process compiles the source on disk, which an upgrade may have replaced.
            answered = _loaded(verified(self._key, self._answer))
            self._compiled = answered or _compile(self._function, self._signature, self._key)[0]
        return self._compiled and self._compiled.entry_point

    def cancel(self) -> None:
        if self._process is not None:
            self._process.kill()

    def _start_compiler(self) -> None:
        request = pickle.dumps((self._function.__module__, self._function.__name__, self._signature))
        try:
            if getattr(sys, "frozen", False) or not sys.executable:
                raise FileNotFoundError("no interpreter")
            self._process = process = subprocess.Popen(
                [sys.executable, *["-O"] * sys.flags.optimize, "-P", "-m", __name__],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                start_new_session=True,
            )
        except OSError:
            self._answer = b""  # so it is compiled here after all
            return

        def wait() -> None:
            self._answer = process.communicate(request)[0]

        threading.Thread(target=wait, name="remat-opt-compiler", daemon=True).start()


def _loaded(code: bytes | None) -> Any:
    if code is None:
        return None
    # These are Numba's internals. If a release changes them, the kernel is compiled in this process.
    with contextlib.suppress(Exception), compiler_lock.global_compiler_lock:
        _CONTEXT.refresh()
        return compiler.CompileResult._rebuild(_CONTEXT, *pickle.loads(code))


def _compile(function: Callable[..., Any], signature: Any, key: str) -> tuple[Any, bytes]:
    """The kernel, and its code as the cache now holds it."""
    for callee in CALLEES.keys() - _REGISTERED:
        numba.extending.register_jitable(**CALLEES[callee])(callee)
        _REGISTERED.add(callee)
    dispatcher = numba.njit(function, **KERNEL_OPTIONS)
    dispatcher.compile(signature)
    compiled, code = dispatcher.overloads[signature], b""
    with contextlib.suppress(Exception):
        if not compiled.library.has_dynamic_globals:  # addresses, which hold in this process only
            code = serialize.dumps(compiled._reduce())
            kernel_cache.save(function, key, code)
    return compiled, code


def _answer_request() -> None:
    module, name, signature = pickle.load(sys.stdin.buffer)
    function = getattr(importlib.import_module(module), name).function
    key = kernel_cache.key_of(function, signature)
    sys.stdout.buffer.write(checksummed(key, _compile(function, signature, key)[1]))


if __name__ == "__main__":
    _answer_request()
