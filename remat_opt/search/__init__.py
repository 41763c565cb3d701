"""Searching over schedules directly, with no solver."""
