"""Running a large head and its loss, or a wide MLP, in chunks of rows, so that neither exists whole."""

from remat_opt.torch.splitting.splitter import Splitter
from remat_opt.torch.splitting.wide import gradient_target

__all__ = ["Splitter", "gradient_target"]
