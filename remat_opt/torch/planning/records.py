"""What a recorded step leaves behind. Slots are numbers here, and no record holds a tensor."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from remat_opt.torch.runtime.slots import Name
from remat_opt.torch.splitting import Choices

HELD = 1 << 60  # the release of a slot that outlives the forward pass

JOINED = "+"  # ends the name of a point that stands for several of autograd's nodes

# What the forward pass does with a new slot. A spare is held, once autograd saves it, while there is room.
DROP, KEEP, PAGE, KEEP_AND_PAGE, SPARE = range(5)

# A bare call is one that the table need not know of. A plain one only reads, and makes one value.
IN_FULL, PLAIN, BARE = range(3)


@dataclass(slots=True)
class Line:
    """One call as the recorder sees it, for a later step to be checked against."""

    func: Any
    traits: Any
    options: list[Any] | None  # None where it has none that could change its traits
    name: Name
    seconds: float = 0.0
    need: Any = 0  # the most that it allocates
    first: int = 0  # of its slots
    stop: int = 0
    saved: int = 0  # how many tensors autograd has saved once it has run
    is_noted: bool = False  # so that it can be rerun
    reads: Any = ()  # the slots of its arguments
    result: int = -1  # the slot of its result, if that is one new tensor
    clock: int = 0  # the entries before it
    way: int = IN_FULL  # how a step that follows it runs it
    let_go: Any = ()  # the slots whose memory is free by now
    roles: Any = None  # of its tensors, where autocast casts some
    noted_casts: Any = ()  # the slots of those of autocast's casts in it that are noted


class Beside(NamedTuple):
    """The bytes that the rest of the program holds beside a step."""

    before: int = 0  # through its forward pass
    between: int = 0  # at most, between its two passes
    during: int = 0  # through its backward pass

    def excess_over(self, other: "Beside") -> int:
        return max(0, *(ours - theirs for ours, theirs in zip(self, other, strict=True)))


class Entry(NamedTuple):
    """One operation as the planner sees it: a call, a cast inside one, or work that was not seen."""

    name: Name
    first: int
    stop: int
    kernels: str = ""
    seconds: float = 0.0
    launch: float = 0.0
    workspace: int = 0
    inputs: tuple[int, ...] = ()
    written: tuple[int, ...] = ()
    may_rerun: bool = False


class Point(NamedTuple):
    """An autograd node that unpacks or allocates, with the sums and copies that the engine makes after it."""

    rank: int  # among the step's nodes
    name: Name
    seconds: float
    launch: float
    workspace: int
    slots: list[int]
    saved: list[int]  # the ordinals of the saved tensors that stand for them
    reads: list[int]  # gradients
    makes: list[int]
    is_custom: bool  # it may write to what it unpacks
    unknown: Any  # its call, if that has to be seen running; until then its figures are a guess


@dataclass
class Backward:
    """Gradients are numbered, and a number stands for a storage."""

    points: list[Point] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)
    arriving: list[int] = field(default_factory=list)
    stored: set[int] = field(default_factory=set)  # they outlive the backward pass
    unreached: set[int] = field(default_factory=set)  # slots saved by nodes that no root reaches
    pageable: set[int] = field(default_factory=set)  # the stored ones that could leave with their weights
    partial: set[int] = field(default_factory=set)  # those that wait for more of such a weight's gradient

    def paged(self) -> "Backward":
        points = [x._replace(reads=[y for y in x.reads if y not in self.partial]) for x in self.points]
        return replace(self, points=points, stored=self.stored - self.pageable)


@dataclass
class Recording:
    """A forward pass."""

    lines: list[Line] = field(default_factory=list)
    entries: list[Entry] = field(default_factory=list)
    sizes: list[int] = field(default_factory=list)  # by slot
    releases: list[int] = field(default_factory=list)  # by slot: the entries before the model let go of it
    saved_slots: list[int] = field(default_factory=list)  # by ordinal; negative for a given tensor
    saved_bytes: list[int] = field(default_factory=list)
    pinned: set[int] = field(default_factory=set)  # slots that must stay, though their call could be rerun
    reread: set[int] = field(default_factory=set)  # slots that a backward pass inside it unpacked
    resident: int = 0  # the bytes that were there before it
    staying: int = 0  # the part of those that the plan leaves to paged state, beyond its window
    copies: int = 0  # the bytes of given values that it had to copy, and of these records where they count
    choices: Choices = field(default_factory=lambda: Choices({}, {}))  # of what it split
    is_regular: bool = True  # a later step can follow it line by line
    has_other_hooks: bool = False  # such as those of `torch.utils.checkpoint`
