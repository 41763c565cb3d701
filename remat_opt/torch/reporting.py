"""Where a step's memory and time go."""

from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

from remat_opt._support.files import PathLike
from remat_opt._support.units import format_bytes
from remat_opt.analysis.explain import explain
from remat_opt.core.graph import Graph
from remat_opt.core.result import Result
from remat_opt.torch.planning.usage import layer_of, table, uses_at_peak
from remat_opt.torch.state import Traffic

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_LAYERS_SHOWN = 10
_PAGED = (
    "{} of weights, gradients and optimizer state are paged, and also use the room that the step leaves.\n"
    "From one step of the optimizer to the next, {} were read and {} written."
)


class Layer(NamedTuple):
    """What a layer holds at the peak, and the seconds of its first runs and of its reruns."""

    bytes: int
    seconds: float
    recomputing: float


@dataclass(frozen=True, kw_only=True)
class Report:
    """One step by its plan. Sizes are bytes, and times are seconds predicted from measured kernels.

    memory: by kind, at the step's peak. It adds up to `peak`.
    time: by kind. Python's own time is left out.
    layers: by a layer's name, those that hold most first.
    paged_state: its `size`, and the bytes `read` and `written` between the optimizer's last two steps, as
        counted. None unless state is paged.
    """

    name: str
    budget: int
    peak: int
    unplanned_peak: int
    memory: Mapping[str, int]
    time: Mapping[str, float]
    layers: Mapping[str, Layer]
    paged_state: Traffic | None = None

    @classmethod
    def of(
        cls, graph: Graph, plan: Result, parts: Mapping[str, int], paged_state: Traffic | None
    ) -> "Report":
        memory, time = Counter[str](), defaultdict[str, float](float)
        layers = defaultdict[str, list[float]](lambda: [0, 0.0, 0.0])
        for kind, layer, size in uses_at_peak(graph, plan, parts):
            memory[kind] += size
            if layer is not None:
                layers[layer][0] += size
        for node in graph.operations:
            time["backward pass" if node.backward else "forward pass"] += node.cost_cpu
            layers[layer_of(graph, node)][1] += node.cost_cpu
        for name, _, seconds in explain(graph, plan).recomputed:
            time["recomputing"] += seconds
            layers[layer_of(graph, graph.node(name))][2] += seconds
        if plan.timing is not None and plan.paging_cost:
            time["waiting for pages"] = max(0, (plan.cost or 0) - sum(time.values()))
        ranked = sorted(layers.items(), key=lambda item: (-item[1][0], -sum(item[1][1:])))
        return cls(
            name=graph.name or "the model",
            budget=plan.budget or 0,
            peak=plan.peak_ram or 0,
            unplanned_peak=graph.base_peak,
            memory=dict(memory.most_common()),
            time=dict(time),
            layers={name or "(top module)": Layer(int(size), *seconds) for name, (size, *seconds) in ranked},
            paged_state=paged_state,
        )

    def _shown_layers(self) -> dict[str, Layer]:
        """Those that hold most, and then those that take longest."""
        names = list(self.layers)[: _LAYERS_SHOWN // 2]
        slowest = sorted(self.layers.keys() - set(names), key=lambda name: -sum(self.layers[name][1:]))
        shown = {name: self.layers[name] for name in [*names, *slowest][:_LAYERS_SHOWN]}
        if rest := [x for name, x in self.layers.items() if name not in shown]:
            shown[f"{len(rest)} other layers"] = Layer(*map(sum, zip(*rest, strict=True)))
        return shown

    def __str__(self) -> str:
        total, sizes = (
            sum(self.time.values()) or 1,
            map(format_bytes, (self.peak, self.budget, self.unplanned_peak)),
        )
        memory = [(kind, format_bytes(x), f"{x / self.peak:.0%}") for kind, x in self.memory.items()]
        time = [(kind, _milliseconds(x), f"{x / total:.0%}") for kind, x in self.time.items()]
        layers = [
            (name, format_bytes(size), *map(_milliseconds, rest))
            for name, (size, *rest) in self._shown_layers().items()
        ]
        paged = [*map(format_bytes, self.paged_state or ())]
        return "\n\n".join(
            [
                "A step of {} peaks at {} in a budget of {}. Unplanned, it would take {}.".format(
                    self.name, *sizes
                ),
                f"Memory at the peak\n{table(memory)}",
                *([_PAGED.format(*paged)] if paged else []),
                f"Time, as predicted from its kernels\n{table(time)}",
                f"By layer\n{table([('', 'at the peak', 'running', 'recomputing'), *layers])}",
            ]
        )

    def plot(self, path: PathLike | None = None) -> "Figure":
        """Bars of memory and time, by kind and by layer. It is written to `path` if one is given."""
        from remat_opt.plot.usage import usage

        layers = self._shown_layers()
        sizes = self.memory, {name: x.bytes for name, x in layers.items()}
        seconds = self.time, {name: x.seconds + x.recomputing for name, x in layers.items()}
        return usage(f"A step of {self.name}", sizes, seconds, path)


def _milliseconds(seconds: float) -> str:
    return f"{1000 * seconds:,.1f} ms"
