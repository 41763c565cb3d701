"""A kernel's machine code: from Numba's cache, or else from a compiler in another process.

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
from numba.core import caching, compiler, compiler_lock, registry, serialize

from remat_opt._support.jit import CALLEES

_CONTEXT = registry.cpu_target.target_context


class Build:
    """One kernel, for arguments of given types."""

    def __init__(self, function: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        self._function, self._signature = function, tuple(map(numba.typeof, arguments))
        self._compiled = _from_cache(function, self._signature)
        self._process: subprocess.Popen[bytes] | None = None
        self._answer: bytes | None = None
        if self._compiled is None and not numba.config.DISABLE_JIT:
            self._start_compiler()

    @property
    def is_done(self) -> bool:
        return self._compiled is not None or self._answer is not None

    def code(self) -> Callable[..., Any] | None:
        if self._compiled is None and self._answer is not None:
            self._compiled = _from_answer(self._answer) or _compile(self._function, self._signature)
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
                [sys.executable, "-P", "-m", __name__],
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


def _from_cache(function: Callable[..., Any], signature: Any) -> Any:
    # A damaged file can raise anything, and so does having nowhere to keep a cache.
    with contextlib.suppress(Exception), compiler_lock.global_compiler_lock:
        return caching.FunctionCache(function).load_overload(signature, _CONTEXT)


def _from_answer(answer: bytes) -> Any:
    with contextlib.suppress(Exception), compiler_lock.global_compiler_lock:
        _CONTEXT.refresh()
        return compiler.CompileResult._rebuild(_CONTEXT, *pickle.loads(answer))


def _compile(function: Callable[..., Any], signature: Any) -> Any:
    while CALLEES:
        callee, options = CALLEES.popitem()
        numba.extending.register_jitable(error_model="numpy", **options)(callee)
    dispatcher = numba.njit(function, nogil=True, error_model="numpy", no_cfunc_wrapper=True)
    dispatcher.compile(signature)
    compiled = dispatcher.overloads[signature]
    with contextlib.suppress(Exception):
        cache = caching.FunctionCache(function)
        try:
            cache.save_overload(signature, compiled)
        except Exception:  # its index is damaged
            cache.flush()
            cache.save_overload(signature, compiled)
    return compiled


if __name__ == "__main__":
    module, name, types = pickle.load(sys.stdin.buffer)
    result = _compile(getattr(importlib.import_module(module), name).function, types)
    sys.stdout.buffer.write(serialize.dumps(result._reduce()))
