"""The traced executor: one graph of the whole step, recorded from fake tensors and run in its place."""

from remat_opt.torch.traced.backend import Backend
from remat_opt.torch.traced.executor import TracedExecutor, trace_step
from remat_opt.torch.traced.recording import is_recording
from remat_opt.torch.traced.sites import USE_THE_TAPE

__all__ = ["USE_THE_TAPE", "Backend", "TracedExecutor", "is_recording", "trace_step"]
