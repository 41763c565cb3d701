import json

import remat_opt as ro

CHAIN = "example:chain:8"


def test_solve_then_check(cli, tmp_path):
    plan = tmp_path / "plan.json"
    status, out, _ = cli("solve", CHAIN, "--budget", 4, "--output", plan)
    assert status == 0
    assert all(
        text in out for text in ("optimal", "overhead      52.941%", "peak RAM      4 B", "lower bound   26")
    )
    assert cli("check", CHAIN, plan)[0] == 0
    status, out, _ = cli("check", CHAIN, plan, "--budget", 3)
    assert (status, "over the budget of 3 B" in out) == (1, True)


def test_json_is_the_plan(cli, tmp_path):
    _, out, _ = cli("solve", CHAIN, "--budget", 4, "--json", "--output", tmp_path / "plan.json")
    plan = json.loads(out)
    assert plan == json.loads((tmp_path / "plan.json").read_text())
    assert (plan["format"], plan["version"], plan["cost"], plan["steps"][0]) == (
        "remat-opt-plan",
        4,
        26,
        ["compute", 0],
    )


def test_front_saves_what_it_prints(cli, tmp_path):
    status, out, _ = cli("front", CHAIN, "--least", 2, "--gap", 0, "--output", tmp_path / "front.json")
    front = ro.read_front(tmp_path / "front.json")
    assert (status, front.at(4).cost, front.none_fits_in) == (0, 26, 2)
    assert str(front) in out


def test_no_plan_is_status_1_and_still_a_file(cli, tmp_path):
    assert cli("solve", CHAIN, "--budget", 2, "--output", tmp_path / "plan.json")[0] == 1
    assert ro.read_plan(tmp_path / "plan.json").status == "infeasible"
    assert cli("check", CHAIN, tmp_path / "plan.json")[0] == 1


def test_check_does_not_trust_the_file(cli, tmp_path):
    plan = ro.solve(CHAIN, 4).to_dict() | {"cost": 17}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    verdict = json.loads(cli("check", CHAIN, tmp_path / "plan.json", "--json")[1])
    assert (verdict["cost"], "17" in verdict["message"]) == (26, True)


def test_info(cli):
    facts = json.loads(cli("info", CHAIN, "--json")[1])
    assert (facts["operations"], facts["base_cost"], facts["base_peak"], facts["ram_floor"]) == (
        17,
        17,
        10,
        3,
    )
    assert "10 B" in cli("info", CHAIN)[1]


def test_solvers(cli):
    assert {row["name"]: row["installed"] for row in json.loads(cli("solvers", "--json")[1])}["highs"]
    assert "glpk" in cli("solvers")[1]


def test_a_missing_argument_is_named(cli):
    status, _, error = cli("check", "example:chain:4")
    assert (status, "Missing argument" in error) == (2, True)
