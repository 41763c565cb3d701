"""The traced executor: one graph of the whole step, recorded from fake tensors and run in its place."""

from remat_opt.torch.traced.executor import TracedExecutor, trace_step

__all__ = ["TracedExecutor", "trace_step"]
