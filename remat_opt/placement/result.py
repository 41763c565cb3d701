"""The result of `place`, and its files."""

import json
import warnings
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from remat_opt._support.files import PathLike, replacing
from remat_opt._support.units import format_exact_bytes
from remat_opt.core.graph import NodeId, numbered
from remat_opt.core.result import Result
from remat_opt.core.schedule import ACTIONS, COMPUTE
from remat_opt.errors import GraphError, OptionError
from remat_opt.io.program import program_of
from remat_opt.placement.header import header_text, require_prefix
from remat_opt.placement.layout import Layout, PlacedStep
from remat_opt.placement.models import planned_tflite, weights_for_header

FORMAT = "remat-opt-placement"


class Block(NamedTuple):
    """From `step` until its `free`, `tensor` is at `offset`. None is scratch, held for that step only."""

    step: int
    tensor: NodeId | None
    offset: int


class Home(NamedTuple):
    """A stored tensor's place on storage and, if it is resident between steps, its `offset` in the arena."""

    tensor: NodeId
    storage_offset: int
    offset: int | None


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class Placement:
    """Addresses for `plan`, which is the plan given unless `replanned`.

    The arena holds all but `fixed_ram`: `size + fixed_ram <= budget`.
    """

    plan: Result
    budget: int | None
    replanned: bool
    _layout: Layout = field(repr=False)
    _origin: str = "as given"  # of the plan, for the summary

    @property
    def size(self) -> int:
        """The bytes of the arena."""
        return self._layout.size

    @property
    def alignment(self) -> int:
        return self._layout.alignment

    @property
    def storage_size(self) -> int:
        """The bytes that the plan needs on storage, the homes of stored tensors included."""
        return self._layout.storage_size

    @cached_property
    def blocks(self) -> tuple[Block, ...]:
        """In the order of the steps; within a compute, its results and then its workspace."""
        ids = numbered(self._layout.graph).ids
        return tuple(
            Block(span.start, ids[span.tensor] if span.kind == "tensor" else None, offset)
            for span, offset in zip(self._layout.spans, self._layout.offsets, strict=True)
        )

    @cached_property
    def stored(self) -> tuple[Home, ...]:
        """Where each stored tensor must be before the first step."""
        layout = self._layout
        return tuple(
            Home(node, layout.storage_offsets[tensor], layout.resident.get(tensor))
            for tensor, node in enumerate(layout.graph.stored)
        )

    def to_dict(self) -> dict[str, Any]:
        """The content of the JSON file, as plain data."""
        layout, ids = self._layout, numbered(self._layout.graph).ids
        return {
            "format": FORMAT,
            "version": 2 if layout.graph.stored else 1,  # a reader of version 1 would not load them
            **{name: getattr(self, name) for name in ("size", "alignment", "storage_size", "budget")},
            "fixed_ram": layout.graph.fixed_ram,
            "peak_ram": layout.replay.peak_ram,
            "cost": layout.replay.cost,
            "replanned": self.replanned,
            "graph_name": layout.graph.name,
            "fingerprint": layout.graph.fingerprint,
            "stored": [home._asdict() for home in self.stored],
            "blocks": [
                {**block._asdict(), "size": span.size, "stop": span.stop, "kind": span.kind}
                for block, span in zip(self.blocks, layout.spans, strict=True)
            ],
            "steps": [_step_record(step, ids) for step in layout.steps()],
        }

    def save(self, path: PathLike, *, prefix: str = "remat", model: PathLike | None = None) -> None:
        """Write `.json`, a C header `.h`, or the `.tflite` model with this plan in it, whole or not at all.

        prefix: starts every name in a header.
        model: where the weights come from, if the graph was not read straight from its model.
        """
        content = self._content_for(path, prefix, model)
        with replacing(path) as scratch:
            scratch.write_bytes(content)

    def _content_for(self, path: PathLike, prefix: str, model: PathLike | None) -> bytes:
        layout, suffix = self._layout, require_format(path, prefix)
        if suffix == ".json":
            return f"{json.dumps(self.to_dict(), allow_nan=False)}\n".encode()
        if suffix == ".tflite":
            return planned_tflite(layout, program_of(layout.graph), model)
        try:
            program = program_of(layout.graph)
        except GraphError as error:
            warnings.warn(f"The header has addresses, but no operators. {error}", stacklevel=3)
            program = None
        weights = None if program is None else weights_for_header(layout, program, model)
        return header_text(layout, prefix, program, weights).encode()

    def _summary(self) -> list[tuple[str, str]]:
        """Labelled lines in human units."""
        judged, fixed = self._layout.replay, self._layout.graph.fixed_ram
        lines = [
            ("arena", f"{format_exact_bytes(self.size)}, {len(self._layout.spans):,} blocks"),
            ("alignment", f"{self.alignment:,} B"),
            ("unused", f"{format_exact_bytes(self.size + fixed - judged.peak_ram)} at the peak"),
            ("fixed RAM", f"{format_exact_bytes(fixed)}, outside the arena"),
        ]
        if self.budget is not None:
            spare = format_exact_bytes(self.budget - fixed - self.size)
            lines.append(("budget", f"{format_exact_bytes(self.budget)}, with {spare} to spare"))
        if self.storage_size:
            lines.append(("storage", format_exact_bytes(self.storage_size)))
        lines.append(("overhead", f"{judged.overhead:.3%}"))
        if self.replanned:
            return [*lines, ("plan", self.plan.message)]
        return [*lines, ("plan", self._origin), *[("note", judged._caveat)] * bool(judged._caveat)]

    def __str__(self) -> str:
        return "\n".join(f"{label:<14}{text}" for label, text in self._summary())

    def __repr__(self) -> str:
        return f"<Placement of {len(self._layout.spans):,} blocks in {format_exact_bytes(self.size)}>"


def require_format(path: PathLike, prefix: str) -> str:
    """Returns the suffix that tells it."""
    if (suffix := Path(path).suffix.lower()) not in (".json", ".h", ".tflite"):
        raise OptionError(
            f"Cannot tell a format from the name {path}. End it in .json, .tflite, or .h for C."
        )
    require_prefix(prefix)
    return suffix


def _step_record(step: PlacedStep, ids: tuple[NodeId, ...]) -> dict[str, Any]:
    record: dict[str, Any] = {"action": ACTIONS[step.action], "node": ids[step.tensor]}
    if step.action == COMPUTE:
        return record | {
            "inputs": [[ids[tensor], offset] for tensor, offset in step.inputs],
            "results": [[ids[tensor], offset] for tensor, offset in step.results],
            "workspace": step.offset if step.size else None,
        }
    record["offset"] = step.offset
    return record if step.storage_offset is None else record | {"storage_offset": step.storage_offset}
