"""Pyomo's solvers, writers and transformations, which are slow to import. HiGHS needs none of them."""

from importlib import import_module


def load_plugins() -> None:
    import_module("pyomo.environ")
