"""The table of methods, and those that combine solvers and heuristics."""
