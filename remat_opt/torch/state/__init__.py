"""Paging weights, gradients and optimizer state, under a training loop that knows nothing of it.

A paged tensor stays a plain one, and can always be read and written. Its storage points either to the
device's memory or to its *home*, which is a mapped file or pinned host memory. So moving one is only advice,
and code that we do not see gets the right bytes, a little later.

`uses` sees which `pages` each call needs. The `pool` brings them in, and evicts those that the `forecast`
needs last. A budget's `paging` says whether any of this happens, and how much room the pool has.
"""

from remat_opt.torch.state.pages import is_pageable
from remat_opt.torch.state.paging import PAGED_STATE, StatePaging, Traffic, window_for

__all__ = ["PAGED_STATE", "StatePaging", "Traffic", "is_pageable", "window_for"]
