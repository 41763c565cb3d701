"""Running a large linear head and its cross entropy in chunks, so that the logits never exist whole."""

from remat_opt.torch.splitting.logits import DeferredLogits
from remat_opt.torch.splitting.splitter import Splitter

__all__ = ["DeferredLogits", "Splitter"]
