"""The tape executor: the model's own Python runs, and what autograd saves is dropped and rebuilt by a plan."""

from remat_opt.torch.tape.executor import BudgetNotMet, TapeExecutor
from remat_opt.torch.tape.lowering import is_tape_plan

__all__ = ["BudgetNotMet", "TapeExecutor", "is_tape_plan"]
