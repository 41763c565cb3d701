"""Estimating an operation's time where it is not measured."""

# A nominal GPU.
_FLOPS_PER_SECOND = 2e13
_BYTES_PER_SECOND = 1e12
LAUNCH_SECONDS = 3e-6  # to start one kernel, however small


def estimate_seconds(flops: float, bytes_moved: float) -> float:
    """As long as its arithmetic or its memory traffic takes, whichever is slower."""
    return max(flops / _FLOPS_PER_SECOND, bytes_moved / _BYTES_PER_SECOND)
