"""RAM by slot, in blocks, so that a change to a long range is priced without visiting every slot."""

from typing import NamedTuple

import numpy as np

from remat_opt._support.jit import inner, vectorised
from remat_opt.core.graph import Floats, Ints

BLOCK = 32


class Profile(NamedTuple):
    """The bytes over the budget in a slot are `level[slot] + lift[slot // BLOCK]`, negative if it fits.

    Whole bytes are exact in floats, which vectorise better than integers.
    """

    level: Floats
    lift: Floats  # by block
    top: Floats  # its highest level
    excess: Floats  # its summed bytes over the budget
    weight: Floats  # the penalty for each of those bytes
    change_slot: Ints  # a proposal: from each of these slots on, the level changes by that many bytes
    change_bytes: Floats
    changes: Ints  # how many there are, as an array of one
    total: Floats  # the summed excess, as an array of one


def new_profile(weight: Floats, most_changes: int) -> Profile:
    blocks = len(weight)
    return Profile(
        level=np.empty(blocks * BLOCK + 1),
        lift=np.empty(blocks),
        top=np.empty(blocks),
        excess=np.empty(blocks),
        weight=weight,
        change_slot=np.empty(most_changes, np.int64),
        change_bytes=np.empty(most_changes),
        changes=np.zeros(1, np.int64),
        total=np.zeros(1),
    )


@inner
def propose(profile: Profile, start: int, stop: int, amount: float) -> None:
    """Add `amount` to the slots from `start` up to, not including, `stop`."""
    count = profile.changes[0]
    profile.change_slot[count], profile.change_bytes[count] = start, amount
    profile.change_slot[count + 1], profile.change_bytes[count + 1] = stop, -amount
    profile.changes[0] = count + 2


@inner
def sort_changes(profile: Profile) -> None:
    slots, amounts = profile.change_slot, profile.change_bytes
    for index in range(1, profile.changes[0]):
        slot, amount, place = slots[index], amounts[index], index
        while place and slots[place - 1] > slot:
            slots[place], amounts[place] = slots[place - 1], amounts[place - 1]
            place -= 1
        slots[place], amounts[place] = slot, amount


@inner
def penalty_change(profile: Profile) -> float:
    """What the sorted proposal would add to the weighted excess."""
    penalty = amount = 0.0
    for index in range(profile.changes[0] - 1):
        amount += profile.change_bytes[index]
        start, stop = profile.change_slot[index], profile.change_slot[index + 1]
        if amount == 0 or start == stop:
            continue
        for block in range(start // BLOCK, (stop - 1) // BLOCK + 1):
            lift = profile.lift[block]
            if profile.top[block] + lift + max(amount, 0.0) > 0:
                low, high = max(start, block * BLOCK), min(stop, (block + 1) * BLOCK)
                penalty += profile.weight[block] * _excess_change(profile.level, low, high, lift, amount)
    return penalty


@inner
def commit(profile: Profile) -> None:
    """Apply the sorted proposal."""
    amount, touched = 0.0, -1
    for index in range(profile.changes[0] - 1):
        amount += profile.change_bytes[index]
        start, stop = profile.change_slot[index], profile.change_slot[index + 1]
        if amount == 0 or start == stop:
            continue
        for block in range(start // BLOCK, (stop - 1) // BLOCK + 1):
            low, high = max(start, block * BLOCK), min(stop, (block + 1) * BLOCK)
            if high - low == BLOCK:
                profile.lift[block] += amount
                if profile.excess[block] == 0 and profile.top[block] + profile.lift[block] <= 0:
                    continue
            else:
                for slot in range(low, high):
                    profile.level[slot] += amount
            if touched not in (-1, block):
                summarise(profile, touched)
            touched = block
    if touched >= 0:
        summarise(profile, touched)


@inner
def summarise(profile: Profile, block: int) -> None:
    top, excess = _top_and_excess(profile.level, block * BLOCK, profile.lift[block])
    profile.total[0] += excess - profile.excess[block]
    profile.top[block], profile.excess[block] = top, excess


@vectorised
def _excess_change(level: Floats, start: int, stop: int, lift: float, amount: float) -> float:
    change = 0.0
    for slot in range(np.uint64(start), np.uint64(stop)):  # unsigned: no check for negative indices
        change += max(level[slot] + lift + amount, 0.0) - max(level[slot] + lift, 0.0)
    return change


@vectorised
def _top_and_excess(level: Floats, start: int, lift: float) -> tuple[float, float]:
    top, excess = level[start], 0.0
    for offset in range(BLOCK):
        value = level[np.uint64(start + offset)]
        top = max(top, value)
        excess += max(value + lift, 0.0)
    return top, excess
