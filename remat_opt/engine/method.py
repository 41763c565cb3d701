"""What a method is."""

from abc import ABC, abstractmethod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from remat_opt.engine.session import Session


class Method(ABC):
    """A way to find schedules or bounds. It hands them to a session, which alone decides what is claimed."""

    # The order of the schedules that its bounds cover, or None if it proves nothing.
    bound_class: str | None = None
    pages = False
    recomputes = True
    reorders = False  # its plans move first runs, whether or not the user asked
    takes_storage = False
    uses_solver = False
    alternative: str | None = "adaptive"  # the method to suggest if this one finds nothing

    @property
    @abstractmethod
    def name(self) -> str: ...

    def prepare(self, session: "Session") -> None:
        """Refuse what it cannot honour. This is called even where counting will settle the matter."""
        session.settings.refuse(self.name, "options", "warm_start")

    @abstractmethod
    def run(self, session: "Session") -> None:
        """Call `session.offer` and `session.prove` until done, or until `session.clock` has expired."""
