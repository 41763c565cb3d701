"""Algorithms that find schedules with no solver."""
