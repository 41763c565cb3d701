"""A quick start."""

import os
import subprocess
import sys


def python(code, **environment):
    return subprocess.run(
        [sys.executable, "-c", code],
        env=os.environ | environment,
        capture_output=True,
        text=True,
        check=True,
        timeout=300,
    )


def test_help_loads_nothing_heavy():
    code = "import sys, remat_opt.cli; print({'numpy', 'numba', 'pyomo', 'networkx'} & {*sys.modules})"
    assert python(code).stdout == "set()\n"
