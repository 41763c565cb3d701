"""Paging on channels: the least time on a GPU's link, and the least energy on an SD card."""

from statistics import median

import remat_opt as ro

PCIE = ro.Storage.preset("pcie", seconds_per_cost=1e-9)


def test_two_channels(targets, once, report):
    rows = targets("channels")
    results = once(
        lambda: [ro.solve(x.graph(), x.budget, storage=PCIE, channels=2, time_limit=20) for x in rows]
    )
    for row, result in zip(rows, results, strict=True):
        unpaged = ro.solve(row.graph(), row.budget, time_limit=20)
        costs = unpaged.cost, row.best_known, result.cost, result.lower_bound
        figures = " | ".join(f"{100 * (cost / result.base_cost - 1):.3f}" for cost in costs)
        report(f"| {row.name} | {row.share} | {figures} | {result.seconds:.1f} |")
    report(f"two channels: median gap {median(result.gap for result in results):.3%}")
    assert all(result.cost <= row.best_known * 1.0005 for row, result in zip(rows, results, strict=True))
    assert median(result.gap for result in results) < 0.005


def test_one_channel_under_a_deadline(targets, once, report):
    def solve(row, **rule):
        card = ro.Storage.preset(
            "raspberry-pi-4" if row.name.endswith("a72") else "cortex-m4", seconds_per_cost=1
        )
        rules = {"objective": "energy", "max_slowdown": row.max_slowdown, "storage": card, **rule}
        return ro.solve(row.graph(), row.budget, **rules, gap=5e-6, time_limit=20)

    rows = targets("offload")
    results = once(lambda: [solve(row, channels=1) for row in rows])
    ratios = [result.cost / solve(row, overlap=False).cost for row, result in zip(rows, results, strict=True)]
    report(
        f"one channel: {sum(result.status == 'optimal' for result in results)} of {len(rows)} optimal, "
        f"longest {max(result.seconds for result in results):.1f} s, "
        f"energy {min(ratios):.4f} to {max(ratios):.7f} of that with blocking transfers"
    )
    assert all(ro.simulate(row.graph(), result).valid for row, result in zip(rows, results, strict=True))
    assert max(ratios) <= 1 + 5e-6
