"""Someone who already has PyTorch may lack the rest of its extra."""

import subprocess
import sys

import pytest

from tests.support.checks import need_module

need_module("torch")


@pytest.mark.parametrize("missing", ["platformdirs", "psutil", "torch"])
def test_each_package_of_the_torch_extra_is_named_with_the_remedy(missing):
    code = f"""
import sys, remat_opt as ro
sys.modules[{missing!r}] = None
try:
    import remat_opt.torch
except ro.MissingExtraError as error:
    print(error)
"""
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert f"needs {missing}," in run.stdout
    assert 'pip install ".[torch]"' in run.stdout
