"""Runs, stages and points: the forms of a schedule that models and heuristics work in."""
