"""The classical heuristics, each judged by the same simulator as everything else."""

from remat_opt.baselines.chen import ChenGreedy, ChenSqrt
from remat_opt.baselines.griewank import Griewank
from remat_opt.baselines.group_merge import GroupMerge
from remat_opt.baselines.knapsack import Knapsack
from remat_opt.baselines.split import Split, candidate_graph, evaluate_split

__all__ = [
    "ChenGreedy",
    "ChenSqrt",
    "Griewank",
    "GroupMerge",
    "Knapsack",
    "Split",
    "candidate_graph",
    "evaluate_split",
]
