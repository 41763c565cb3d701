"""Turning decisions into schedules, with no solver."""
