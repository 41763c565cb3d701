"""Keeping an example within the limit on a graph's nodes."""

from remat_opt._support import reading
from remat_opt._support.units import require_number
from remat_opt.errors import GraphError


def require_size(name: str, count: int, nodes_each: int, other_nodes: int = 0) -> None:
    require_number(name, count, least=1, whole=True)
    if count > (most := (reading.MAX_NODES - other_nodes) // nodes_each):
        raise GraphError(
            f"With {name} = {count:,} the example would have over {reading.MAX_NODES:,} nodes, which is the "
            f"limit. Give at most {most:,}."
        )
