"""Addresses for a plan's tensors, in one arena."""
