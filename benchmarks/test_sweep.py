"""A whole sweep, the start of its workers included."""

import remat_opt as ro


def test_ten_budgets(targets, once, benchmark, report):
    path = next(row.path for row in targets("proven") if row.name == "torch_gpt2_small")
    table = once(lambda: ro.sweep(path, [f"{share}%" for share in range(95, 45, -5)]))
    report(f"sweep of torch_gpt2_small over 10 budgets: {benchmark.stats['max']:.1f} s")
    assert {row.status for row in table} == {"optimal"}
