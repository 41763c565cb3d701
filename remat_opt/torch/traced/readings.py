"""How to read the objects whose state is not made of Python references."""

import os
import pickle
import random
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch

from remat_opt.torch.generators import Seeds
from remat_opt.torch.traced.places import MISSING, Reading


class Draws(Reading):
    """A random generator. Drawing from it between steps changes no trace."""


@contextmanager
def untraced() -> Iterator[None]:
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def reading_of(value: Any, name: str) -> Reading | None:
    kind = type(value)
    if issubclass(kind, torch.Tensor):  # a graph refers to it, so its values may change
        return Reading(name, partial(_form, value))
    if issubclass(kind, np.ndarray):
        return Reading(name, lambda: (value.shape, value.dtype.str, value.tobytes()), partial(_fill, value))
    if issubclass(kind, bytearray):
        return Reading(name, partial(bytes, value), partial(value.__setitem__, slice(None)))
    if kind is ContextVar:
        return Reading(name, partial(value.get, MISSING), lambda old: old is MISSING or value.set(old))
    if issubclass(kind, random.Random) and not issubclass(kind, random.SystemRandom):
        return Draws(name, value.getstate, value.setstate, guarded=False)
    if issubclass(kind, np.random.RandomState):
        return _pickled(name, partial(value.get_state, legacy=False), value.set_state)
    if issubclass(kind, np.random.Generator):
        bits = value.bit_generator
        return _pickled(name, lambda: bits.state, partial(setattr, bits, "state"))
    return None


def values_of(tensor: torch.Tensor, name: str) -> Reading:
    def read() -> bytes:
        with untraced():
            dense = tensor.detach().to_dense().resolve_conj().resolve_neg().cpu().contiguous()
            return bytes(dense.view(-1).view(torch.uint8).numpy())

    return Reading(name, read)


def environment() -> Reading:
    return Reading("os.environ", lambda: dict(vars(os.environ)["_data"]), equal=dict.__eq__)


def global_generators() -> Draws:
    def read() -> Seeds:
        with untraced():
            return Seeds(torch.device("cpu"), everything=True)

    def write(seeds: Seeds) -> None:
        with untraced():
            seeds.restore()

    def unmoved(seeds: Seeds, _: Seeds) -> bool:
        with untraced():
            return not seeds.moved

    return Draws("the global generators", read, write, guarded=False, equal=unmoved)


def _pickled(name: str, read: Any, write: Any) -> Draws:
    return Draws(name, lambda: pickle.dumps(read()), lambda old: write(pickle.loads(old)), guarded=False)


def _form(x: torch.Tensor) -> tuple[Any, ...]:
    with untraced():
        if x.is_nested or torch.nn.parameter.is_lazy(x):
            return ()
        return x.shape, x.layout == torch.strided and x.stride(), x.dtype, x.device, x.requires_grad


def _fill(array: Any, state: tuple[Any, str, bytes]) -> None:
    if not array.dtype.hasobject:
        array[...] = np.frombuffer(state[2], array.dtype).reshape(state[0])
