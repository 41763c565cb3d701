"""The layer and the line that each traced operation comes from, and errors that name them."""

import re
from bisect import bisect_right
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import torch
from torch import fx
from torch.fx.experimental.proxy_tensor import get_proxy_mode

from remat_opt.errors import TraceError
from remat_opt.torch.private.autograd import next_sequence_number, running_node, sequence_number

NOTHING_TO_TRAIN = "Nothing that the model returns needs a gradient. Unfreeze it, call it under no_grad"


class Refusal(TraceError):
    """Its argument is the cause and a remedy. The tape is always another."""

    def __str__(self) -> str:
        tape = "use the default executor, which runs the model's own code"
        return f"{self.args[0]}, or {tape} (drop plan=, reorder= and constraints=)."


class Site(NamedTuple):
    layer: str = ""  # as in `named_modules`, so empty for the model itself
    line: str = "its forward"

    @classmethod
    def of(cls, layers: Mapping[str, str], modules: Iterable[str], lines: Sequence[tuple[str, Any]]) -> Self:
        """From Dynamo's stacks, where a module is its id, followed by "@" and a count if it runs again."""
        names = ["", *(layers[key] for x in modules if (key := x.partition("@")[0]) in layers)]
        own = [x for x in lines[1:] if not x[0].startswith(torch.__path__[0])] or lines
        return cls(names[-1], "{}:{}".format(*own[-1])) if own else cls(names[-1])

    def refusal(self, problem: str, remedy: str) -> Refusal:
        where = f"{self.layer} ({self.line})" if self.layer else self.line
        return Refusal(f"In {where}: {problem}. {remedy}")

    def untraceable(self, error: Exception) -> Refusal:
        lines = [x.strip(" .:") for x in str(error).strip().splitlines()[:2]] or [type(error).__name__]
        return self.refusal(
            f"the code cannot be traced ({'. '.join(filter(None, lines))[:300]})",
            "Check that it runs on these arguments, that no branch or shape depends on a tensor's values, "
            "and that torch.compile(fullgraph=True) accepts it",
        )


def site_of(node: fx.Node) -> Site:
    return node.meta.get("site") or Site()


def layers_of(model: torch.nn.Module) -> dict[str, str]:
    return {str(id(module)): name for name, module in model.named_modules()}


class Origins(fx.Interpreter):
    """Runs Dynamo's graph under the tracer. A node of the backward pass gets its forward operation's site."""

    def __init__(self, module: fx.GraphModule, model: torch.nn.Module, device: torch.device) -> None:
        """`device` takes the place of the meta device."""
        super().__init__(module)
        self.extra_traceback, self.site, self._device, self._layers = False, Site(), device, layers_of(model)
        self._numbers, self._sites = [-1], [Site()]  # autograd numbers its nodes in order

    def mark_new_nodes(self) -> None:
        tracer = get_proxy_mode().tracer
        create = tracer.create_node

        def create_with_site(*args: Any, **kwargs: Any) -> fx.Node:
            if (differentiated := running_node()) is not None:
                self.site = self._sites[bisect_right(self._numbers, sequence_number(differentiated)) - 1]
            node = create(*args, **kwargs)
            node.meta["site"] = self.site
            return node

        tracer.create_node = create_with_site

    def run_node(self, node: fx.Node) -> Any:
        if node.op.startswith("call"):
            lines = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
            self.site = Site.of(self._layers, node.meta.get("nn_module_stack", ()), lines)
            self._numbers.append(next_sequence_number())
            self._sites.append(self.site)
        return super().run_node(node)

    def fetch_args_kwargs_from_env(self, node: fx.Node) -> Any:
        def placed(x: Any) -> Any:
            return self._device if isinstance(x, torch.device) and x.type == "meta" else x

        args, kwargs = super().fetch_args_kwargs_from_env(node)
        return tuple(map(placed, args)), {name: placed(x) for name, x in kwargs.items()}
