"""Proving optima with the default."""

from statistics import median

import remat_opt as ro
from tests.support.checks import assert_sound


def test_proven_rows(targets, once, report):
    rows = targets("proven")
    graphs = [row.graph() for row in rows]
    pairs = list(zip(rows, graphs, strict=True))
    results = once(lambda: [ro.build_model(graph, row.budget).solve("highs") for row, graph in pairs])
    seconds = [result.seconds for result in results]
    worst = max(result.cost / row.best_known - 1 for row, result in zip(rows, results, strict=True))
    report(
        f"proven: {len(rows)} rows, median {median(seconds):.3f} s, longest {max(seconds):.2f} s, "
        f"at most {worst:.4%} above the best known"
    )
    assert {result.status for result in results} == {"optimal"}
    assert worst <= 1e-4
    for row, graph, result in zip(rows, graphs, results, strict=True):
        assert_sound(graph, result)
        assert result.cost >= row.lower_bound * (1 - 1e-6)
        assert not row.share or graph.budget_bytes(row.share) == row.budget
