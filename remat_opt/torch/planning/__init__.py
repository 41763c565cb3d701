"""From a recorded step to a `Graph`, to a plan for it, and to the instructions that carry the plan out."""
