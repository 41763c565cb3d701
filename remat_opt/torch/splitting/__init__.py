"""Running row-wise computations in chunks of rows, so that their wide values never exist whole.

The `catcher` answers a product that widens its rows with a `deferred` tensor. Each call on one is broken
into `operators`. If the `rules` find that all of them treat each row alone, the call is only noted, and its
results become `values` and `terms`. When one is read, `regions` computes it: a narrow one by a `recipe` that
`chunks` runs in a `loop`, and a wide one whole, by eager's own calls. The `splitter` holds the planner's
decisions, a `policy` applies them to one step, and `sizing` measures what a chunk costs.
"""

from remat_opt.torch.splitting.catcher import Catcher
from remat_opt.torch.splitting.deferred import gradient_target
from remat_opt.torch.splitting.policy import Choices
from remat_opt.torch.splitting.splitter import Splitter, with_nodes, without_wide_values

__all__ = ["Catcher", "Choices", "Splitter", "gradient_target", "with_nodes", "without_wide_values"]
