"""The only layer that orchestrates: it joins formulations, solvers, heuristics and the simulator."""
