"""Train a PyTorch model inside a memory budget.

```
model = remat_opt.torch.wrap(model, "8GiB")
model(**batch).loss.backward()
```
"""

from remat_opt._support.extras import require_extra

require_extra("torch", "torch")
require_extra("platformdirs", "torch")
require_extra("psutil", "torch")

from remat_opt.torch.api import backend, budget, max_batch, report, trace, wrap  # noqa: E402
from remat_opt.torch.block import BudgetBlock  # noqa: E402
from remat_opt.torch.module import PlannedModule  # noqa: E402
from remat_opt.torch.pickling import put_pyomo_last  # noqa: E402
from remat_opt.torch.reporting import Report  # noqa: E402

put_pyomo_last()

__all__ = [
    "BudgetBlock",
    "PlannedModule",
    "Report",
    "backend",
    "budget",
    "max_batch",
    "report",
    "trace",
    "wrap",
]
