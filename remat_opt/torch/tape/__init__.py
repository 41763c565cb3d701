"""The tape executor: the model's own Python runs, and a plan drops and rebuilds what autograd saves."""

from remat_opt.torch.tape.executor import TapeExecutor, TapeFailure
from remat_opt.torch.tape.lowering import GRADIENTS_STAY, is_tape_plan

__all__ = ["GRADIENTS_STAY", "TapeExecutor", "TapeFailure", "is_tape_plan"]
