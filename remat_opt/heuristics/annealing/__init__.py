"""Simulated annealing over sequences of runs."""
