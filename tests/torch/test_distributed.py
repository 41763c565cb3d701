"""Two gloo processes on loopback, with sequences of different lengths."""

import pytest

from tests.support.checks import need_module

need_module("torch")
need_module("transformers")
need_module("accelerate")

import torch

from tests.support.ranks import RANKS, run_ranks
from tests.support.torch_checks import assert_identical

every_loop = pytest.mark.parametrize(
    ("case", "placement"),
    [(case, placement) for case in ("ddp", "fsdp") for placement in ("inside", "outside")],
)


class Ranks:
    def __init__(self, folder):
        self._folder = folder
        self.statuses, self.output = run_ranks(folder, timeout=300)

    def results(self, case):
        paths = [self._folder / f"{case}-{rank}.pt" for rank in range(RANKS)]
        assert all(path.exists() for path in paths), self.output
        return [torch.load(path) for path in paths]


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return Ranks(tmp_path_factory.mktemp("ranks"))


def test_both_ranks_finish(ranks):
    assert ranks.statuses == [0] * RANKS, ranks.output


@every_loop
def test_weights_are_the_unwrapped_runs(ranks, case, placement):
    for result in ranks.results(case):
        assert result[placement]["recomputed"]
        assert_identical(result[placement]["weights"], result["alone"]["weights"])


@every_loop
def test_communication_overlaps_the_backward_pass(ranks, case, placement):
    for result in ranks.results(case):
        events = result[placement]["events"]
        assert "first layer" in events[events.index("communication") :]
        assert events == result["alone"]["events"]


@every_loop
def test_every_update_is_within_the_budget(ranks, case, placement):
    for result in ranks.results(case):
        assert max(result[placement]["peaks"]) <= result["budget"]


def test_gradients_that_wait_to_be_reduced_are_within_the_budget(ranks):
    for result in ranks.results("fsdp-deep"):
        assert result["recomputed"]
        assert max(result["peaks"]) <= result["budget"]


@pytest.mark.parametrize(
    ("case", "kind"), [("trainer-ddp", "DistributedDataParallel"), ("trainer-fsdp", "FSDPLlamaForCausalLM")]
)
def test_trainer_gives_the_unwrapped_runs_weights(ranks, case, kind):
    for result in ranks.results(case):
        assert result["kind"] == kind
        assert result["recomputed"]
        assert_identical(result["wrapped"], result["alone"])
