"""A quick start."""

from tests.support.checks import python


def test_help_loads_nothing_heavy():
    code = "import sys, remat_opt.cli; print({'numpy', 'numba', 'pyomo', 'networkx'} & {*sys.modules})"
    assert python(code).stdout == "set()\n"
