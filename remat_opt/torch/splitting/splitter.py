"""The planner's decisions on what to split, which last from step to step."""

import math
from dataclasses import replace

import torch

from remat_opt.core.graph import Graph, Node
from remat_opt.engine.counting import fullest_moment
from remat_opt.errors import OptionError
from remat_opt.torch.private.parallel import is_sharded
from remat_opt.torch.settings import Settings
from remat_opt.torch.splitting.catcher import Catcher
from remat_opt.torch.splitting.chunks import OPERATORS
from remat_opt.torch.splitting.policy import Choices, Policy, Tally, coming_bytes

_SHRINKING, _LEAST_SHARE = 4, 1 / 16
_FOR_THE_REST = 0.75  # of the room: the fullest moment is only a bound, and chunks take some too


class Splitter:
    """A step splits by itself what it can see will not fit. If it has no plan, `decide` says what more."""

    def __init__(self, settings: Settings, *, wants_least: bool) -> None:
        self.settings, self._wants_least = settings, wants_least
        self.tally = Tally()  # of the latest step that was recorded
        self.reset()

    def reset(self) -> None:
        self._widths: set[int] = set()
        self._share, self._room = 1.0, math.inf

    def for_step(
        self, parameters: list[torch.Tensor], room: float, followed: Choices | None
    ) -> Catcher | None:
        """`room` is what an absolute budget leaves beside all that is always resident."""
        # With other modes on, Dynamo would capture each block again.
        if followed is not None and not (followed.deferred or self.settings.compile):
            return None
        if any(map(is_sharded, parameters)):
            if self.settings.split:
                raise OptionError("A sharded model cannot be split. Leave split out.")
            return None
        policy = self._policy(room if room < math.inf else self._room)
        policy.splits_losses, policy.followed = bool(self.settings.split), followed
        policy.share = self._share
        policy.widths = None if self._wants_least else self._widths
        if followed is None:
            self.tally, policy.gradients = policy.tally, sum(map(coming_bytes, parameters))
        return Catcher(policy)

    def for_inference(self, parameters: list[torch.Tensor], room: int) -> Catcher | None:
        if self.settings.split is False or any(map(is_sharded, parameters)):
            return None
        return Catcher(replace(self._policy(room), is_trained=False))

    def _policy(self, room: float) -> Policy:
        is_allowed, measures = self.settings.split is not False, self.settings.costs != "estimate"
        return Policy(room, is_allowed, self.settings.compile, measures)

    def decide(self, graph: Graph, budget: int) -> bool:
        """For a step that has no plan: split the fewest widths that make room, or else use smaller chunks.

        Returns whether anything has changed.
        """
        room, floor = budget - graph.fixed_ram, fullest_moment(graph)[0]
        sizes = {x: y for x, y in self.tally.products.items() if x not in self._widths | self.tally.sure}
        has_chunks = any(map(_is_chunked, graph.operations)) and self._share > _LEAST_SHARE
        no_chunks = with_nodes(graph, [replace(x, workspace=0) if _is_chunked(x) else x for x in graph.nodes])
        if self.settings.split is False or self._wants_least or not (sizes or has_chunks):
            return False
        self._room = room
        if has_chunks and (not sizes or fullest_moment(no_chunks)[0] < floor):
            self._share /= _SHRINKING
            return True
        for width in sorted(sizes, key=sizes.__getitem__, reverse=True):
            self._widths.add(width)
            floor = fullest_moment(without_wide_values(graph, sizes[width]))[0] - graph.fixed_ram
            if floor <= _FOR_THE_REST * room:
                break
        return True

    def is_wide(self, size: int) -> bool:
        """Whether a tensor of so many bytes seems to be the widest product's result, or to come from it."""
        return 2 * size >= max(self.tally.products.values(), default=math.inf)


def without_wide_values(graph: Graph, size: int) -> Graph:
    """About what is left once a product with a result of so many bytes is split."""

    def lighter(node: Node) -> Node:
        is_weights = node.backward and node.output
        own, workspace = (
            0 if 2 * x >= size and not is_weights else x for x in (node.cost_ram, node.workspace)
        )
        return replace(node, cost_ram=own, workspace=workspace)

    return with_nodes(graph, [*map(lighter, graph.nodes)])


def with_nodes(graph: Graph, nodes: list[Node]) -> Graph:
    return Graph(nodes, graph.edges, fixed_ram=graph.fixed_ram, seconds_per_cost=1.0)


def _is_chunked(node: Node) -> bool:
    return any(x in str(node.extra.get("op")) for x in (*OPERATORS, "_ChunkedBackward"))
