"""A lower bound, and the class of schedules that it covers."""

from dataclasses import dataclass

ANY_ORDER, GIVEN_ORDER, STAGED = "any-order", "given-order", "staged"
ROUNDING_ERROR = 1e-9  # relative; what a computed bound may be off by through rounding alone


@dataclass(frozen=True, kw_only=True)
class ScheduleClass:
    """The schedules that a bound, or a proof that none fits, is about. By default, all of them.

    order: "any-order", "given-order" or "staged"; each class holds the next.
    paging: whether schedules that page are among them.
    reruns: whether schedules that recompute are.
    constrained: whether it is only those that meet the user's constraints, or changes to the model.
    """

    order: str = ANY_ORDER
    paging: bool = True
    reruns: bool = True
    constrained: bool = False

    def includes(self, other: "ScheduleClass") -> bool:
        """Whether every schedule of `other` is one of these, so that a bound on these holds for it."""
        holds_order = self.order in (other.order, ANY_ORDER) or (
            self.order == GIVEN_ORDER and other.order != ANY_ORDER
        )
        return (
            holds_order
            and self.paging >= other.paging
            and self.reruns >= other.reruns
            and self.constrained <= other.constrained
        )

    def __str__(self) -> str:
        limits = {"no paging": not self.paging, "no reruns": not self.reruns, "constrained": self.constrained}
        return ", ".join([self.order, *(limit for limit, applies in limits.items() if applies)])


@dataclass(frozen=True)
class Bound:
    """No schedule that `covers` holds costs less than `value`, which is infinite if none fits."""

    value: float
    covers: ScheduleClass
    source: str  # who proved it
    reason: str = ""  # the proof in words, where it is that simple
    up_to: int = 0  # it holds for this budget too, if that is larger than the one in hand


def relative_gap(cost: float, bound: float) -> float:
    """How far a cost may be above the optimum, as a fraction of that cost."""
    return max(0.0, (cost - bound) / cost) if cost else 0.0


def is_proven(cost: float | None, bound: float | None, gap: float = 0.0) -> bool:
    """Whether a plan of this cost may be called optimal."""
    if cost is None or bound is None:
        return False
    return relative_gap(cost, bound) <= max(gap, 10 * ROUNDING_ERROR)
