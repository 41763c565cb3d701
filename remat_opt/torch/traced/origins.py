"""The layer and the line that each traced operation comes from."""

import sys
from bisect import bisect_right
from typing import Any

import torch
from torch import fx

from remat_opt.torch.traced.sites import Site, Sites


class Origins:
    """Gives each new node a site. One of the backward pass gets that of its forward operation."""

    def __init__(self, sites: Sites, tracer: fx.Tracer) -> None:
        self._entry = sites.entry
        # Autograd numbers its nodes in order, each just before its operation runs.
        self._numbers, self._sites = [torch.autograd._get_sequence_nr()], [sites.entry]
        create = tracer.create_node

        def create_with_site(*args: Any, **kwargs: Any) -> fx.Node:
            node, differentiated = create(*args, **kwargs), torch._C._current_autograd_node()
            if differentiated is not None:
                node.meta["site"] = self.of_gradient(differentiated)
            else:
                node.meta["site"] = sites.at(sys._getframe())
                if (number := torch.autograd._get_sequence_nr()) > self._numbers[-1]:
                    self._numbers.append(number)
                    self._sites.append(node.meta["site"])
            return node

        tracer.create_node = create_with_site

    def knows(self, node: torch.autograd.graph.Node) -> bool:
        return bool(node._sequence_nr() >= self._numbers[0])

    def of_gradient(self, node: torch.autograd.graph.Node | None) -> Site:
        if node is None:
            return self._entry
        return self._sites[min(bisect_right(self._numbers, node._sequence_nr()), len(self._sites) - 1)]


def site_of(node: fx.Node) -> Site:
    return node.meta.get("site") or Site("", "its forward")
