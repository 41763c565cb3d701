"""Telling when an extra attribute may be one of ours in another spelling, or a unit for one."""

import difflib
import re
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any

from remat_opt.core.graph import node
from remat_opt.core.graph.unit_words import UNKNOWN_SCALE, unused_unit, words_in
from remat_opt.errors import GraphError

EXTRAS = "extra_attributes"  # the graph's attribute that names those that only look as if they mattered
EXTRA_REMEDY = "If it is just an extra, say so (extras=, or convert --extra)."
_OF_THE_GRAPH = ("fixed_ram", "order", "seconds_per_cost", "workspace", "output", "recomputable")
_OF_A_NODE = (*node.ATTRIBUTES[1:], "inputs", *_OF_THE_GRAPH[:3])
# Parts that give away what a name is about, wherever they stand in it.
_TELLING = {
    "workspace": "workspace",
    "scratch": "workspace",
    "recomput": "recomputable",
    "produce": "produced_by",
    "backward": "backward",
    "fixed": "fixed_ram",
}
_ABOUT_INPUTS = re.compile(
    r"deps?$|depend|pred(s?$|ec)|parent|input(s|ids)?\d*$|reads|^(args|from|after|skip)$"
)
_AFFIXES = re.compile(r"^(is|has|graph|node)|(flag|value|list|ids|s)$")


@lru_cache(maxsize=1024)
def fold(name: str) -> str:
    """Its letters and digits, without regard to case."""
    return re.sub(r"[\W_]+", "", name.casefold())


@lru_cache(maxsize=1024)
def _nearest_name(name: str, ours: tuple[str, ...]) -> str | None:
    folded = {fold(known): known for known in ours}
    for part, known in _TELLING.items():
        if part in fold(name) and known in ours:
            return known
    bare = _AFFIXES.sub("", fold(name))
    close = difflib.get_close_matches(fold(name), folded, n=1, cutoff=0.82)
    return folded.get(bare) or (folded[close[0]] if close else None)


def named_extras(value: object) -> set[str]:
    """The names in the attribute `EXTRAS`: a list or, since GraphML has none, text with commas."""
    if isinstance(value, str):
        return {name.strip() for name in value.split(",")}
    if value is not None and not isinstance(value, list | tuple | set):
        raise GraphError(f"{EXTRAS} is {value!r:.50}. Give a list of names.")
    return set(map(str, value or ()))


def doubts(
    of_nodes: Iterable[Mapping[Any, Any]],
    of_graph: Mapping[Any, Any],
    seconds_per_cost: float | None = None,
    extras: Container[str] = (),
) -> Iterator[tuple[str, str]]:
    """The unused attributes that seem meant to count, each with the reason, except those in `extras`."""
    for holders, ours in ((of_nodes, _OF_A_NODE), ([of_graph], _OF_THE_GRAPH)):
        for name, value in (pair for attributes in holders for pair in attributes.items()):
            if name not in extras and name != "name" and value is not None:
                for reason in _reasons(str(name), value, ours, seconds_per_cost):
                    yield name, reason


def lost_edges(
    nodes: Sequence[node.Node], edges: Collection[tuple[node.NodeId, node.NodeId]], extras: Container[str]
) -> Iterator[tuple[str, str]]:
    """The attributes that hold ids of other nodes, and so may be inputs that no edge states."""
    holders: dict[str, list[node.Node]] = {}
    for x in nodes:
        for name in (name for name in x.extra if name != "name" and name not in extras):
            holders.setdefault(name, []).append(x)
    ids = {str(x.id) for x in nodes} if holders else set()
    joined = {(str(source), str(target)) for source, target in edges} if holders else set()
    for name, holding in holders.items():
        is_telling, lost = not edges or _ABOUT_INPUTS.search(fold(str(name))), None
        for own, other in ((str(x.id), word) for x in holding for word in _listed(x.extra[name], ids)):
            # A stride is an id by chance, and a layer's type may be the id of the first of its kind.
            if other in ids and other != own and (is_telling or not other.isdecimal()):
                if not lost and joined.isdisjoint({(other, own), (own, other)}):
                    lost = own, other
            elif not is_telling:
                lost = None
                break
        if lost:
            remedy = "Add that input, or map the name to inputs (attributes=, or convert --attribute)."
            yield name, f"node {lost[0]!r} names {lost[1]!r} in it, and no edge joins them. {remedy}"


def _listed(value: object, ids: Container[str]) -> list[str]:
    if isinstance(value, list | tuple | set):
        return list(map(str, value))
    text = str(value) if isinstance(value, str | int) else ""
    parts = [text] if text in ids else map(str.strip, re.split(r"""[,;|'"\[\]]""", text))
    return [word for part in parts for word in ([part] if part in ids else part.split())]


def _reasons(name: str, value: object, ours: tuple[str, ...], seconds: float | None) -> Iterator[str]:
    if (known := _nearest_name(name, ours)) == name:
        yield f"{name!r} is not read in that place. Move it, and do not nest it."
    elif known:
        yield f"{name!r} may stand for {known!r}. Rename it, or map it (attributes=, or convert --attribute)."
    elif isinstance(value, dict):
        for inner, item in value.items():
            yield from _reasons(str(inner), item, ours, seconds)
    elif isinstance(value, str) and _states_unit(name, value, seconds):
        yield f"{value!r:.50} is a unit. State it in a name instead, as in 'size (MB)' or 'cost (ms)'."


def _states_unit(name: str, value: str, seconds: float | None) -> bool:
    if "unit" not in fold(name):  # a remark such as "needs 3 MB" is about something else
        return unused_unit([value.casefold(), *re.findall(r"\bin (\w+)", value.casefold())], seconds)
    words = words_in(value)
    return unused_unit(words, seconds) or any(x.isalpha() and UNKNOWN_SCALE.fullmatch(x) for x in words)
