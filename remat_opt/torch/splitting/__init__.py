"""Running a large head with its loss, or a wide MLP, in chunks of rows, so that neither exists whole.

The `catcher` answers a product that widens its rows with a `deferred` tensor. Calls that treat each row alone
are `noting`'s to add to its `region`, as `steps`. Where the rows are narrow again, at a product or a cross
entropy, `chunks` runs the region. Any other use computes it whole. The `splitter` sets each step's `policy`.
"""

from remat_opt.torch.splitting.catcher import Catcher
from remat_opt.torch.splitting.deferred import gradient_target
from remat_opt.torch.splitting.splitter import Splitter, has_head

__all__ = ["Catcher", "Splitter", "gradient_target", "has_head"]
