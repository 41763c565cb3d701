"""The layer and the line that each traced operation comes from."""

import re
from bisect import bisect_right
from typing import Any, NamedTuple

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from remat_opt.errors import TraceError
from remat_opt.torch.private.autograd import next_sequence_number, running_node, sequence_number

USE_THE_TAPE = "use the default executor, which runs the model's own code (drop plan= and reorder=)"


class Site(NamedTuple):
    layer: str = ""  # as in `named_modules`, so empty for the model itself
    line: str = "its forward"

    def refusal(self, problem: str, remedy: str) -> TraceError:
        where = f"{self.layer} ({self.line})" if self.layer else self.line
        return TraceError(f"In {where}: {problem}. {remedy}, or {USE_THE_TAPE}.")


def site_of(node: fx.Node) -> Site:
    return node.meta.get("site") or Site()


class Origins(fx.Interpreter):
    """Runs Dynamo's graph under the tracer. A node of the backward pass gets its forward operation's site."""

    def __init__(self, module: fx.GraphModule, device: torch.device) -> None:
        """`device` takes the place of the meta device."""
        super().__init__(module)
        self.extra_traceback, self.site, self._device = False, Site(), device
        self._numbers: list[int] = []  # autograd numbers its nodes in order
        self._sites: list[Site] = []
        tracer = get_proxy_mode().tracer
        create = tracer.create_node

        def create_with_site(*args: Any, **kwargs: Any) -> fx.Node:
            node, differentiated = create(*args, **kwargs), running_node()
            if differentiated is not None and self._sites:
                self.site = self._sites[
                    max(0, bisect_right(self._numbers, sequence_number(differentiated)) - 1)
                ]
            node.meta["site"] = self.site
            return node

        tracer.create_node = create_with_site

    def run_node(self, node: fx.Node) -> Any:
        if node.op.startswith("call"):
            self.site = _site_in_source(node)
            self._numbers.append(next_sequence_number())
            self._sites.append(self.site)
        return super().run_node(node)

    def fetch_args_kwargs_from_env(self, node: fx.Node) -> Any:
        def placed(x: Any) -> Any:
            return self._device if isinstance(x, torch.device) and x.type == "meta" else x

        args, kwargs = super().fetch_args_kwargs_from_env(node)
        return tuple(map(placed, args)), {name: placed(x) for name, x in kwargs.items()}


def _site_in_source(node: fx.Node) -> Site:
    """Dynamo spells a layer as Python reaches it, such as `L['model'].layers[0]`."""
    path = next(reversed(node.meta.get("nn_module_stack", {}).values()), ("",))[0]
    parts = re.findall(r"\w+", path.partition("]")[2])
    lines = [x for x in re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")]
    own = [x for x in lines[1:] if not x[0].startswith(torch.__path__[0])] or lines
    return Site(
        ".".join(x for x in parts if x not in ("_modules", "__self__")),
        ":".join(own[-1]) if own else Site().line,
    )
