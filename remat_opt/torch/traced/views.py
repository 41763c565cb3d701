"""Rebuilding a chain of views in one call, since a plan keeps no view between its uses."""

from collections.abc import Callable, Container, Iterable
from typing import Any

import torch
from torch import fx


class Views:
    """Layouts are learnt from real tensors, whose strides may differ from the traced ones."""

    def __init__(self, nodes: Iterable[fx.Node], owners: Container[fx.Node]) -> None:
        roots: dict[fx.Node, fx.Node] = {}
        for node in nodes:
            if node in owners:
                roots[node] = node
            elif len(sources := node.all_input_nodes) == 1 and sources[0] in roots:
                roots[node] = roots[sources[0]]
        self.roots = {node: root for node, root in roots.items() if node is not root}
        self._layouts: dict[fx.Node, tuple[object, tuple[Any, ...]]] = {}

    def build(self, node: fx.Node, base: torch.Tensor, by_chain: Callable[[fx.Node], Any]) -> Any:
        """The value of `node`, where `base` is that of its root."""
        base_layout = base.stride(), base.storage_offset()
        known = self._layouts.get(node)
        if known is not None and known[0] == base_layout:
            return base.as_strided(*known[1])
        view = by_chain(node)
        if isinstance(view, torch.Tensor) and _differs_in_layout_only(view, base):
            self._layouts[node] = base_layout, (view.shape, view.stride(), view.storage_offset())
        return view


def _differs_in_layout_only(view: torch.Tensor, base: torch.Tensor) -> bool:
    def content(x: torch.Tensor) -> tuple[object, ...]:
        return id(x.untyped_storage()), x.dtype, x.is_conj(), x.is_neg()

    return content(view) == content(base)
