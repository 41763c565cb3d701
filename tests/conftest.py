import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from hypothesis import settings

import remat_opt as ro
from remat_opt.methods.borrowing import Lender
from tests.support.checks import wait_for_kernels

settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=150)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Compile the kernels before any worker starts, so that tests with a time limit get the search."""
    search = partial(ro.solve, "example:edge-vgg", "60%", "search", work_limit=0.01)
    with ThreadPoolExecutor() as pool:
        kinds = {}, {"constraints": [ro.constraints.MaxReruns(9)]}, {"channels": 1}
        for rules in kinds:
            pool.submit(search, **rules)
    search(channels=1)  # now that Numba is loaded, this starts the small kernels too
    wait_for_kernels()


@pytest.fixture(scope="session", autouse=True)
def _private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REMAT_OPT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def usual_handlers():
    """A background job, as CI may be, ignores SIGINT."""
    usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
    before = {number: signal.signal(number, handler) for number, handler in usual.items()}
    yield
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.fixture
def nothing_to_borrow(monkeypatch):
    """The adaptive solve gets nowhere, so a full model has only a greedy start, and must do the work."""
    monkeypatch.setattr(Lender, "run", lambda *_, **__: None)
    monkeypatch.setattr(Lender, "lend", lambda *_, **__: None)
    monkeypatch.setattr(Lender, "plan", None)


@pytest.fixture
def cli(capsys):
    """Run the command line in this process; returns the exit status, standard output and standard error."""
    from remat_opt.cli import main

    def run(*arguments):
        with pytest.raises(SystemExit) as exit_info:
            main([str(argument) for argument in arguments])
        return exit_info.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def seeded_torch():
    import torch

    torch.manual_seed(0)
    torch.set_num_threads(1)
