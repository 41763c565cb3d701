import json
import os

import pytest

import remat_opt as ro


@pytest.mark.parametrize("budget", [2, 4])
def test_a_plan_comes_back_whole(tmp_path, budget):
    result = ro.solve("example:chain:4", budget, max_slowdown=2)
    result.save(tmp_path / "plan.json")
    assert ro.read_plan(tmp_path / "plan.json") == result


def test_the_documented_fields_are_enough(tmp_path):
    steps = [["compute", 0], ["compute", 1], ["compute", 2]]
    (tmp_path / "plan.json").write_text(
        json.dumps(
            {"format": "remat-opt-plan", "version": 1, "status": "feasible", "budget": 3, "steps": steps}
        )
    )
    assert ro.simulate("example:chain:1", ro.read_plan(tmp_path / "plan.json")).valid


def test_a_failed_write_keeps_the_old_file(tmp_path, monkeypatch):
    def full_disk(_):
        raise OSError(28, "No space left on device")

    path = tmp_path / "plan.json"
    path.write_text("old")
    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(ro.FileError, match="No space"):
        ro.solve("example:chain:4", 4).save(path)
    assert (path.read_text(), list(tmp_path.iterdir())) == ("old", [path])
