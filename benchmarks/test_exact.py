"""Proving optima with the default, and how that compares with the full model."""

from statistics import geometric_mean, median

import remat_opt as ro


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


def test_default_against_checkmate(targets, once, report):
    rows = [row for row in targets("proven") if row.name.startswith("keras_")]

    def both(row):
        return [
            ro.solve(row.graph(), row.budget, method, time_limit=60) for method in ("adaptive", "checkmate")
        ]

    pairs = once(lambda: [both(row) for row in rows])
    for row, (default, full) in zip(rows, pairs, strict=True):
        cells = [f"{r.status} {r.cost} in {r.seconds:.2f} s" for r in (default, full)]
        report(f"{row}: adaptive {cells[0]}; checkmate {cells[1]}")
    ratio = geometric_mean(min(full.seconds, 60) / default.seconds for default, full in pairs)
    report(f"adaptive is {ratio:.0f} times as fast as checkmate (geometric mean of {len(rows)} rows)")
    assert all(full.cost is None or default.cost <= full.cost for default, full in pairs)
