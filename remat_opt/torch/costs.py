"""The time and workspace of each operation: measured on the device and cached, or estimated."""

import json
import os
import platform
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.utils import _pytree as pytree
from torch.utils.flop_counter import flop_registry

from remat_opt.errors import FileError, TraceError
from remat_opt.files import write_text
from remat_opt.roofline import LAUNCH_SECONDS, estimate_seconds
from remat_opt.torch.memory import peaks_of

_TIMING_SECONDS = 0.02  # an operation is repeated for about this long, and at least twice


class Cost(NamedTuple):
    seconds: float
    workspace: int
    sizes: list[int]  # of its results; a real kernel may allocate more, or less, than a fake one


def tensors_in(value: Any) -> list[torch.Tensor]:
    return [leaf for leaf in pytree.tree_leaves(value) if isinstance(leaf, torch.Tensor)]


def storage_bytes(tensor: torch.Tensor) -> int:
    """What the allocator hands out, which on CUDA is whole blocks of 512 bytes."""
    block = 512 if tensor.is_cuda else 1
    return -(-tensor.untyped_storage().nbytes() // block) * block


def _sizes(result: Any) -> list[int]:
    return [storage_bytes(tensor) for tensor in tensors_in(result)]


def estimate(node: fx.Node) -> Cost:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda source: source.meta["val"])
    result = node.meta.get("val")
    count = flop_registry.get(getattr(node.target, "overloadpacket", None))
    flops = count(*args, **kwargs, out_val=result) if count else 0
    if "flash_attention_for_cpu" in str(node.target):  # PyTorch has no count for it
        backward = "backward" in str(node.target)
        flops = (10 if backward else 4) * args[backward].numel() * args[backward + 1].shape[-2]
    moved = sum(x.nbytes for x in tensors_in((args, kwargs, result)))
    return Cost(LAUNCH_SECONDS + estimate_seconds(flops, moved), 0, _sizes(result))


def measure(nodes: Sequence[fx.Node], device: torch.device) -> list[Cost]:
    """Run each distinct operation on made-up values, unless the cache has it."""
    path = _cache_path(device)
    known = _read_cache(path)
    signatures = [_signature(node) for node in nodes]
    new = {
        signature: node for signature, node in zip(signatures, nodes, strict=True) if signature not in known
    }
    if new:
        devices = [] if device.type == "cpu" else [device]
        with (
            torch.random.fork_rng(devices, device_type=device.type if devices else "cuda"),
            torch.no_grad(),
            torch.autocast(device.type, enabled=False),
        ):
            timings: list[Cost] = []
            peaks = peaks_of((_timed(node, device, timings) for node in new.values()), device)
        for (signature, node), cost, peak in zip(new.items(), timings, peaks, strict=True):
            expected = _sizes(node.meta.get("val"))
            sizes = cost.sizes if len(cost.sizes) == len(expected) else expected
            known[signature] = Cost(cost.seconds, max(0, peak - sum(sizes)), sizes)
        with suppress(OSError, FileError):  # without a cache it is only slower
            path.parent.mkdir(parents=True, exist_ok=True)
            write_text(path, json.dumps(known))
    return [known[signature] for signature in signatures]


def _timed(node: fx.Node, device: torch.device, timings: list[Cost]) -> Callable[[], object]:
    """Append the operation's time and sizes to `timings`, and return a call of it."""
    failure = None
    for integers in (0, 1):  # zero is a safe index, and one a safe divisor
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), lambda x: _made_up(x.meta["val"], integers))  # noqa: B023

        def run(args: Any = args, kwargs: Any = kwargs) -> object:
            result = node.target(*args, **kwargs)
            if device.type != "cpu":
                torch.accelerator.synchronize(device)
            return result

        try:
            start = time.perf_counter()
            sizes = _sizes(run())
            times = [time.perf_counter() - start]
        except (RuntimeError, IndexError) as error:
            failure = error
            continue
        while len(times) < 2 or (sum(times[1:]) < _TIMING_SECONDS and len(times) < 8):
            if times[-1] > 10 * _TIMING_SECONDS:
                break
            times.append(_seconds(run))
        timings.append(Cost(min(times), 0, sizes))
        return run
    cause = str(failure).partition("\n")[0]
    raise TraceError(f"{node.target} cannot be measured ({cause}). Pass costs='estimate'.") from failure


def _seconds(run: Callable[[], object]) -> float:
    start = time.perf_counter()
    run()
    return time.perf_counter() - start


def _made_up(like: Any, integers: int) -> Any:
    if not isinstance(like, torch.Tensor):
        return like
    extent = 1 + sum((size - 1) * stride for size, stride in zip(like.shape, like.stride(), strict=True))
    value = 0.5 if like.is_floating_point() or like.is_complex() else integers
    flat = torch.full((max(extent, 0),), value, dtype=like.dtype, device=like.device)
    return flat.as_strided(like.shape, like.stride())


def _signature(node: fx.Node) -> str:
    def describe(source: fx.Node) -> Any:
        x = source.meta["val"]
        return f"{x.dtype}{[*x.shape]}{x.stride()}{x.device.type}" if isinstance(x, torch.Tensor) else x

    return f"{node.target}{fx.node.map_arg((node.args, node.kwargs), describe)}"


def _cache_path(device: torch.device) -> Path:
    folder = (
        os.environ.get("REMAT_OPT_CACHE")
        or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "remat_opt"
    )
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        hardware = f"{platform.node()}-{torch.backends.cpu.get_cpu_capability()}-{torch.get_num_threads()}"
    name = "".join(
        char if char.isalnum() else "-" for char in f"{torch.__version__}-{device.type}-{hardware}"
    )
    return Path(os.path.expanduser(folder)) / f"torch-{name}.json"


def _read_cache(path: Path) -> dict[str, Cost]:
    try:
        return {
            key: Cost(float(cost[0]), int(cost[1]), list(cost[2]))
            for key, cost in json.loads(path.read_text()).items()
        }
    except (OSError, ValueError, TypeError, LookupError, AttributeError):
        return {}
