"""A whole training step whose weights and optimizer state are stored, in a tenth of its memory."""

import json
import subprocess
import sys
import time
from math import inf

import pytest

import remat_opt as ro

EXAMPLE, SHARE, GAP, SECONDS = "example:transformer-7b-adam", "10%", 0.01, 10
MISSED = pytest.mark.xfail(reason="on channels the gap stays between 1% and 2%")
LINKS = pytest.mark.parametrize("channels", [None, *(pytest.param(count, marks=MISSED) for count in (1, 2))])


@LINKS
def test_the_7b_step_with_default_settings(once, report, channels):
    """The solve aims at its default gap, so the figure is when it first came within 1%."""
    within = []

    def note(progress):
        if progress.cost and progress.lower_bound >= (1 - GAP) * progress.cost:
            within.append(progress.seconds)

    result = once(
        lambda: ro.solve(EXAMPLE, SHARE, storage="pcie", channels=channels, time_limit=SECONDS, progress=note)
    )
    report(
        f"7B with Adam, channels={channels}: {result.cost:.3f} s a step for {result.base_cost:.3f}, gap "
        f"{result.gap:.3%} after {result.seconds:.1f} s, within 1% after {min(within, default=inf):.1f} s; "
        f"{result.bytes_read / 1e9:.1f} GB read, {result.bytes_written / 1e9:.1f} GB written"
    )
    assert ro.simulate(EXAMPLE, result).valid
    assert result.gap <= GAP


@LINKS
def test_the_7b_step_from_the_command_line(once, report, channels):
    """In a new process, which is timed whole."""
    command = [sys.executable, "-m", "remat_opt", "solve", EXAMPLE, "--budget", SHARE, "--storage", "pcie"]
    command += ["--gap", str(GAP), "--json", *(["--channels", str(channels)] if channels else [])]
    started = time.monotonic()
    plan = json.loads(once(lambda: subprocess.run(command, capture_output=True, check=True).stdout))
    report(f"the command, channels={channels}: gap {plan['gap']:.3%} in {time.monotonic() - started:.1f} s")
    assert plan["status"] == "optimal"
