"""The judge of every schedule."""

from remat_opt.simulator.replay import Replay, replay

__all__ = ["Replay", "replay"]
