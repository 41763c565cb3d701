"""The judge of every schedule."""

from remat_opt.simulator.lifetimes import Lifetime, lifetimes_of
from remat_opt.simulator.replay import Replay, replay

__all__ = ["Lifetime", "Replay", "lifetimes_of", "replay"]
