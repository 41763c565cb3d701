"""The tape executor: the model's own Python runs, and a plan drops and rebuilds what autograd saves."""

from remat_opt.torch.tape.executor import TapeExecutor, TapeFailure
from remat_opt.torch.tape.lowering import is_tape_plan

__all__ = ["TapeExecutor", "TapeFailure", "is_tape_plan"]
