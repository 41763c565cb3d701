"""The tape: the model's own Python runs, its calls are recorded, and a plan drops what autograd saves."""
