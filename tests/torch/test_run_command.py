"""`remat-opt run`, on scripts that know nothing of it."""

import json
import shutil
import subprocess
import sys

import pytest

from tests.support.checks import need_module

need_module("torch")

LOOP = """
import json, os, sys
os.environ["OMP_NUM_THREADS"] = "1"
import torch
from itertools import accumulate
from torch import nn
from sibling import WIDTH

ranks = "RANK" in os.environ
torch.manual_seed(0)
model = nn.Sequential(*(x for _ in range(8) for x in (nn.Linear(WIDTH, WIDTH), nn.GELU(), nn.Dropout(0.1))))
if ranks:
    torch.distributed.init_process_group("gloo")
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
with torch.profiler.profile(profile_memory=True) as profiler:
    for _ in range(3):
        nn.functional.mse_loss(model(torch.randn(2048, WIDTH)), torch.ones(2048, WIDTH)).backward()
        optimizer.step(), optimizer.zero_grad()
events = sorted((x for x in profiler.profiler.kineto_results.events() if x.name() == "[memory]"),
                key=lambda x: x.start_ns())
if os.environ.get("RANK", "0") == "0":
    print(json.dumps({
        "weights": [x.flatten().tolist() for x in model.parameters()],
        "peak": max(accumulate(x.nbytes() for x in events)),
        "setting": [__name__, sys.argv[1:], torch.get_num_threads()],
    }))
sys.exit(0 if ranks else 7)
"""
RUN = ["-m", "remat_opt", "run", "--budget", "4MiB"]


FUSED = """
import torch, torch._inductor.config
from torch import nn
torch._inductor.config.cpp.simdlen = 0
model, x = nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Sigmoid(), nn.Linear(8, 4000)), torch.randn(1024, 8)
for _ in range(2):
    with torch.profiler.profile() as profiler:
        model(x).logsumexp(-1).mean().backward()
names = {event.name for event in profiler.events()}
print("remat_opt::split_rows" in names, "aten::tanh" not in names)
"""


@pytest.fixture
def python(tmp_path):
    (tmp_path / "project").mkdir()
    (tmp_path / "project" / "train.py").write_text(LOOP)
    (tmp_path / "project" / "sibling.py").write_text("WIDTH = 32")

    def run(*arguments, folder="."):
        return subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path / folder, capture_output=True, text=True
        )

    return run


def assert_alike(ours, plain):
    assert ours.returncode == plain.returncode, ours.stderr
    assert "BudgetWarning" not in ours.stderr
    found, expected = json.loads(ours.stdout), json.loads(plain.stdout)
    assert found.pop("peak") <= 4 * 2**20 < 0.6 * expected.pop("peak")
    assert found == expected


@pytest.mark.skipif(not (shutil.which("g++") or shutil.which("clang++")), reason="Inductor needs C++")
def test_a_script_is_compiled_and_split(python, tmp_path):
    (tmp_path / "fused.py").write_text(FUSED)
    done = python(*RUN, "--compile", "fused.py")
    assert (done.stdout.split(), "BudgetWarning" in done.stderr) == (["True", "True"], False), done.stderr


def test_a_script_gets_its_own_arguments_folder_variables_and_exit_status(python):
    arguments = "--budget", "its own", "-m", "--help"
    plain = python("project/train.py", *arguments)
    assert plain.returncode == 7
    assert_alike(python(*RUN, "project/train.py", *arguments), plain)
    as_a_module = python(*RUN, "--report", "-m", "train", *arguments, folder="project")
    assert_alike(as_a_module, plain)
    assert "Memory at the peak" in as_a_module.stderr


def test_under_torchrun(python):
    launch = (
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    )
    assert_alike(python(*launch, *RUN, "project/train.py"), python(*launch, "project/train.py"))


def test_a_scripts_errors_and_signals_are_its_own(python, tmp_path):
    (tmp_path / "quits.py").write_text(
        "import signal\ntry: signal.raise_signal(2)\nexcept KeyboardInterrupt: raise EOFError('mine')"
    )
    start = "import signal as s; s.signal(2, s.default_int_handler); from remat_opt.cli import main; main()"
    done = python("-c", start, *RUN[2:], "quits.py")
    assert (done.returncode, done.stderr.splitlines()[-1]) == (1, "EOFError: mine")


def test_a_script_is_the_main_module_to_the_end(python, tmp_path):
    lines = (
        "import atexit, pickle",
        "class Mine: pass",
        "print(__file__)",
        "atexit.register(pickle.dumps, Mine())",
    )
    (tmp_path / "saves.py").write_text("\n".join(lines))
    assert "Pickl" not in python(*RUN, "saves.py").stderr
    assert python(*RUN, "saves.py").stdout == python("saves.py").stdout != ""


def test_a_script_that_trains_nothing_here_is_told_so(python, tmp_path):
    (tmp_path / "idle.py").write_text("")
    done = python(*RUN, "idle.py")
    assert (done.returncode, "no training step ran" in done.stderr) == (0, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--budget", "1GiB", "absent.py"], "no such file"), (["--budget", "much", __file__], "much")],
)
def test_bad_input_is_refused_before_the_script_starts(cli, arguments, message):
    status, _, errors = cli("run", *arguments)
    assert (status, message in errors) == (2, True)
