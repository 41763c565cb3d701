"""The tightest budgets, and the bound over every order."""

from statistics import median

import pytest

import remat_opt as ro


def percent(cost, result):
    return "-" if cost is None else f"{100 * (cost / result.base_cost - 1):.3f}"


@pytest.mark.parametrize("tier", ["tight", "hard"])
def test_thirty_seconds(tier, targets, once, report):
    rows = targets(tier)
    results = once(lambda: [ro.solve(row.graph(), row.budget, time_limit=30) for row in rows])
    for row, result in zip(rows, results, strict=True):
        figures = [percent(x, result) for x in (row.best_known, result.cost, result.lower_bound)]
        ending = result.status if result.gap is None else f"{result.gap:.2%}"
        report(f"| {row.name} | {row.share} | {' | '.join(figures)} | {ending} | {result.seconds:.1f} |")
    gaps = [result.gap for result in results if result.gap is not None]
    above = [
        str(row)
        for row, x in zip(rows, results, strict=True)
        if x.cost and x.cost > (row.best_known or x.cost)
    ]
    report(f"{tier}: median gap {median(gaps):.2%} of the rows with a plan; above the best known: {above}")
    assert "no_solution" not in {result.status for result in results}
    assert all(x.cost is not None for row, x in zip(rows, results, strict=True) if row.best_known)


def test_the_unet(once, report):
    result = once(lambda: ro.solve("example:unet", "40%", time_limit=30))
    report(f"unet at 40%: overhead {result.overhead:.2%}, gap {result.gap:.2%}")
    assert result.gap < 0.02


def test_any_order(targets, once, report):
    rows = [row for row in targets("proven") if not row.name.startswith("layered")]
    pairs = [(row.graph(), row.budget) for row in rows]
    free = once(lambda: [ro.solve(*pair, reorder=True, time_limit=10) for pair in pairs])
    given = [ro.solve(*pair) for pair in pairs]
    seconds = [result.seconds for result in free]
    report(
        f"any order: {sum(result.status == 'optimal' for result in free)} of {len(rows)} optimal, "
        f"median {median(seconds):.2f} s, longest {max(seconds):.1f} s, "
        f"{sum(a.cost < b.cost * (1 - 1e-4) for a, b in zip(free, given, strict=True))} cheaper than as given"
    )
    assert all(a.cost <= b.cost for a, b in zip(free, given, strict=True))
