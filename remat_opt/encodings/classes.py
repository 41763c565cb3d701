"""Telling which class a schedule belongs to."""

import numpy as np

from remat_opt.core.bound import ANY_ORDER, GIVEN_ORDER, STAGED, ScheduleClass
from remat_opt.core.problem import Problem
from remat_opt.core.schedule import Schedule
from remat_opt.encodings.runs import first_runs, is_page_in, runs_of


def class_of(problem: Problem, schedule: Schedule) -> ScheduleClass:
    """The narrowest class that holds a valid schedule."""
    runs = runs_of(problem, schedule)
    first, paged = first_runs(problem, runs), is_page_in(problem, runs)
    rerun = ~first & ~paged
    # A stage pages in, then reruns in order. The closing stage may page in last, too.
    closing = np.flip(np.logical_and.accumulate(np.flip(paged)))
    disordered = rerun[:-1] & ((rerun[1:] & (np.diff(runs) <= 0)) | (paged & ~closing)[1:])
    is_reordered = (np.diff(runs[first]) < 0).any()
    order = ANY_ORDER if is_reordered else GIVEN_ORDER if disordered.any() else STAGED
    return ScheduleClass(order=order, paging=bool(paged.any()), reruns=bool(rerun.any()), constrained=True)
