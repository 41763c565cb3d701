"""Random layered graphs, which have no backward pass and no repeated structure to lean on."""

import math
import random

from remat_opt._support.units import require_number
from remat_opt.core.graph import Graph, Node
from remat_opt.examples.sizes import require_size

_SKIP_CHANCE = 0.3


def layered(nodes: int, seed: int = 0) -> Graph:
    """Each node reads one to three of the layer before, and some an earlier one. A seed gives one graph."""
    require_size("nodes", nodes, 1)
    require_number("seed", seed, least=0, whole=True)
    draw = random.Random(seed).random  # the one method whose sequence Python promises to keep

    def below(count: int) -> int:
        return int(draw() * count)

    width, edges = max(1, math.isqrt(nodes) // 2), []
    for node in range(width, nodes):
        start = node - node % width
        edges += [(start - 1 - below(width), node) for _ in range(1 + below(3))]
        if draw() < _SKIP_CHANCE:
            edges.append((below(start), node))
    listed = [Node(node, 100 + below(900), 100 + below(2900)) for node in range(nodes)]
    return Graph(listed, edges, name=f"layered:{nodes}" + f" (seed {seed})" * bool(seed), seconds_per_cost=1)
