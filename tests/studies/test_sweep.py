import csv
import json
import os
import signal
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from types import SimpleNamespace

import pytest

import remat_opt as ro
from remat_opt.formulations import Checkmate
from remat_opt.studies.sweeps import executors
from remat_opt.studies.sweeps.run import _carry_upwards
from tests.support.checks import need_module

CHAIN = "example:chain:8"
METHODS = ["adaptive", "chen-sqrt-linear"]


def essentials(table):
    return [{name: value for name, value in row.items() if "seconds" not in name} for row in table.records()]


@pytest.fixture(scope="module")
def table():
    return ro.sweep(CHAIN, [2, 3, 4, 5, 6, 10], METHODS, work_limit=2)


def test_rows_front_and_knee(table):
    assert [row.cost for row in table if row.method == "adaptive"] == [None, 45, 26, 22, 21, 17]
    assert [row.peak_ram for row in table.pareto()] == [3, 4, 5, 6, 10]
    assert table.knee().peak_ram == 5  # at (2/7, 5/28); the plan for 4 is at (1/7, 9/28)
    assert table[1].variables > 0
    assert ro.simulate(CHAIN, table[1].plan).valid


def test_files(table, tmp_path):
    table.save(tmp_path / "table.json")
    assert list(ro.read_sweep(tmp_path / "table.json")) == list(table)
    ro.Sweep([replace(table[1], graph='=HYPERLINK("x"),\n1')]).save(tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(newline="") as file:
        (row,) = csv.DictReader(file)
    assert (row["graph"], row["cost"]) == ('\'=HYPERLINK("x"),\n1', "45")


def test_a_larger_budget_never_costs_more(table):
    rows = [table[2], table[3]]
    plans = [rows[0].plan, replace(rows[1].plan, cost=30, status="feasible")]
    _carry_upwards(rows, plans, gap=0)
    assert (plans[1].cost, plans[1].budget, plans[1].status) == (26, 5, "feasible")
    assert ro.simulate(CHAIN, plans[1]).cost == 26


@dataclass(frozen=True, kw_only=True)
class Fragile(Checkmate):
    """Kills its worker: always, or only while the file `once` is absent."""

    once: str | None = None

    def check(self, problem):
        if self.once is None or not os.path.exists(self.once):
            if self.once:
                Path(self.once).touch()
            os.kill(os.getpid(), signal.SIGKILL)


@pytest.mark.parametrize("executor", ["local", "ray"])
def test_failures_are_rows_and_a_killed_worker_is_replaced(executor, tmp_path):
    if executor == "ray":
        need_module("ray")
    methods = [Fragile(), Fragile(once=str(tmp_path / "killed")), "offload", "adaptive"]
    rows = ro.sweep("example:chain:4", [4], methods, executor=executor)
    assert [row.status for row in rows] == ["error", "optimal", "error", "optimal"]
    assert "died" in rows[0].message
    assert "page_in_time" in rows[2].message


@pytest.fixture
def ray():
    need_module("ray")
    import ray

    yield ray
    ray.shutdown()


def test_a_local_ray_listens_on_loopback_only_and_leaves_the_settings_as_they_were(ray):
    import psutil

    def settings():
        switch = os.environ.get("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER")
        return (
            switch,
            os.environ.get("RAY_USAGE_STATS_ENABLED"),
            ray._private.ray_constants.ENABLE_RAY_CLUSTER,
        )

    before, others = settings(), psutil.Process().children(recursive=True)
    listening = []

    def look(*_):
        for process in {psutil.Process(), *psutil.Process().children(recursive=True)} - {*others}:
            with suppress(psutil.NoSuchProcess):
                sockets = [x for x in process.net_connections() if x.status == psutil.CONN_LISTEN]
                listening.extend((process.name(), x.laddr.ip.removeprefix("::ffff:")) for x in sockets)

    ro.sweep(CHAIN, [10], executor="ray", workers=1, progress=look)
    assert {"gcs_server", "raylet"} < {name for name, _ in listening}
    assert {address for _, address in listening} <= {"127.0.0.1", "::1"}, listening
    assert settings() == before


def test_a_ray_that_opens_itself_to_the_network_is_stopped(ray, monkeypatch):
    stopped = []
    context = SimpleNamespace(address_info={"gcs_address": "192.0.2.1:6379"})
    monkeypatch.setattr(ray, "init", lambda *_, **__: context)
    monkeypatch.setattr(ray, "shutdown", lambda: stopped.append(True))
    with pytest.raises(ro.OptionError, match="to the network"):
        ro.sweep(CHAIN, [10], executor="ray")
    assert stopped


def test_ray_gives_the_same_rows_and_joins_by_address(table, ray):
    executors._join(ray, 2, None)  # on loopback only, so the address must be used as it is given
    address = ray.get_runtime_context().gcs_address
    assert address.startswith("127.0.0.1:")
    arguments = f"sweep {CHAIN} --budgets 2,3,4,5,6,10 --methods {','.join(METHODS)} --work-limit 2 --json"
    arguments += f" --executor ray --ray-address {address}"
    rows = json.loads(subprocess.check_output([sys.executable, "-m", "remat_opt", *arguments.split()]))[
        "rows"
    ]
    assert [{name: row[name] for name in essentials(table)[0]} for row in rows] == essentials(table)


def test_resumes_after_kill_9(tmp_path, cli):
    output, journal = tmp_path / "table.json", tmp_path / "table.json.journal"
    arguments = "sweep example:chain:30 --budgets 8,9,10,11 --method search --work-limit 1 --workers 1"
    arguments += f" --output {output}"
    with subprocess.Popen(
        [sys.executable, "-m", "remat_opt", *arguments.split()], stderr=subprocess.DEVNULL
    ) as process:
        while process.poll() is None and not (journal.exists() and journal.read_text().endswith("]}}")):
            time.sleep(0.01)
        process.kill()
    first = json.loads(journal.read_text().splitlines()[1])["plan"]
    assert not output.exists()
    with journal.open("a") as file:
        file.write('\n{"key": "cut sh')
    assert cli(*arguments.split())[0] == 0
    rows = ro.read_sweep(output)
    assert [row.status for row in rows] == ["feasible"] * 4
    assert rows[0].seconds == first["seconds"]
    assert journal.read_text().count('"plan"') == 4


@pytest.mark.parametrize("options", [{"methods": ["adaptve"]}, {"solvers": ["hihgs"]}, {"executor": "rey"}])
def test_mistakes_are_found_before_any_work(options):
    with pytest.raises(ro.OptionError, match="Did you mean"):
        ro.sweep(CHAIN, [4], **options)
