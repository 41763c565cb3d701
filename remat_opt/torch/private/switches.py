"""The global settings that choose a kernel or its precision. The public properties are ten times slower."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch

_C = torch._C
_precision, _set_precision = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter

is_any_autocast_on: Callable[[], bool] = _C._is_any_autocast_enabled
without_autocast = _C._DisableAutocast


class Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _named(*names: str) -> tuple[Switch, ...]:
    """Each is a getter's name, or that and its setter's with a colon between. Older releases lack some."""

    def write(setter: Callable[..., object], value: Any) -> None:
        setter(*value) if isinstance(value, tuple) else setter(value)

    pairs = ((f"_get_{x.partition(':')[0]}", f"_set_{x.rpartition(':')[2]}") for x in names)
    return tuple(Switch(getattr(_C, a), partial(write, getattr(_C, b))) for a, b in pairs if hasattr(_C, a))


def _write_matmul(values: tuple[str, str]) -> None:
    """PyTorch refuses to run if its older switch disagrees with the newer ones, so all are set."""
    cuda, cpu = values
    torch.set_float32_matmul_precision("medium" if cpu == "bf16" else "high" if cuda == "tf32" else "highest")
    _set_precision("cuda", "matmul", cuda)
    _set_precision("mkldnn", "matmul", cpu)


_LAYERS = [(backend, layer) for backend in ("cuda", "mkldnn") for layer in ("conv", "rnn")]


def _write_layers(values: list[str]) -> None:
    _C._set_cudnn_allow_tf32(values[0] == "tf32")
    for key, value in zip(_LAYERS, values, strict=True):
        _set_precision(*key, value)


DEFAULT_DTYPE = (Switch(torch.get_default_dtype, torch.set_default_dtype),)
CPU_PRODUCTS = (
    Switch(lambda: (_precision("cuda", "matmul"), _precision("mkldnn", "matmul")), _write_matmul),
    *_named("mkldnn_enabled"),
)
CUDA_PRODUCTS = CPU_PRODUCTS[:1] + _named(
    "cublas_allow_fp16_reduced_precision_reduction",
    "cublas_allow_bf16_reduced_precision_reduction",
    "cublas_allow_fp16_accumulation",
)
LIBRARIES = (
    Switch(lambda: [_precision(*key) for key in _LAYERS], _write_layers),
    *_named("cudnn_enabled", "cudnn_benchmark", "cudnn_deterministic", "mkldnn_enabled"),
)
DETERMINISM = (
    Switch(
        lambda: (_C._get_deterministic_algorithms(), _C._get_deterministic_algorithms_warn_only()),
        lambda values: _C._set_deterministic_algorithms(values[0], warn_only=values[1]),
    ),
)
ATTENTION = _named(
    "flash_sdp_enabled:sdp_use_flash",
    "mem_efficient_sdp_enabled:sdp_use_mem_efficient",
    "math_sdp_enabled:sdp_use_math",
    "cudnn_sdp_enabled:sdp_use_cudnn",
    "math_sdp_allow_fp16_bf16_reduction",
    "sdp_priority_order",
)
