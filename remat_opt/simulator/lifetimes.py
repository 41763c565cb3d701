"""When each tensor is in RAM during a replay."""

from typing import Literal, NamedTuple

from remat_opt.core.schedule import COMPUTE, FREE, PAGE_IN
from remat_opt.simulator.replay import Replay

Cause = Literal["first run", "rerun", "page-in", "start"]


class Lifetime(NamedTuple):
    """One stay in RAM. `stop` is the step that frees or updates it, or else the number of steps."""

    tensor: int
    start: int
    stop: int
    cause: Cause


def lifetimes_of(judged: Replay) -> list[Lifetime]:
    """Every stay during the steps that could be run, in the order in which they end."""
    problem, done = judged._problem, len(judged.timeline)
    actions, tensors = judged.schedule[:done]._arrays(problem.indexed.ids)
    since: dict[int, tuple[int, Cause]] = {
        tensor: (0, "start") for tensor, is_resident in enumerate(judged._at_start) if is_resident
    }
    has_run, stays = set[int](), []
    for step, (action, tensor) in enumerate(zip(actions.tolist(), tensors.tolist(), strict=True)):
        if action == FREE:
            start, cause = since.pop(tensor)
            stays.append(Lifetime(tensor, start, step, cause))
        elif action == PAGE_IN:
            since[tensor] = (step, "page-in")
        elif action == COMPUTE:
            for old in problem.indexed.replaced.get(problem.producer[tensor], ()):
                start, cause = since.pop(old)
                stays.append(Lifetime(old, start, step, cause))
            for result in problem.results[problem.producer[tensor]]:
                since.setdefault(result, (step, "rerun" if tensor in has_run else "first run"))
            has_run.add(tensor)
    return stays + [Lifetime(tensor, start, done, cause) for tensor, (start, cause) in since.items()]
