"""A layout as a header for C99 and C++: tables of steps and offsets, and no code."""

import hashlib
import re
from collections.abc import Mapping
from string import Template

from remat_opt.core.schedule import ACTIONS
from remat_opt.errors import OptionError
from remat_opt.io.program import Program
from remat_opt.placement import c_text
from remat_opt.placement.c_text import rows
from remat_opt.placement.calls import CallTables, blocks_of
from remat_opt.placement.layout import Layout, Operand

_BODY = Template("""\
#include <stdint.h>

/* The arena holds ${contents}, and must start at a multiple of the alignment. */
#define ${P}_ARENA_SIZE ${size}u
#define ${P}_ALIGNMENT ${alignment}u
#define ${P}_STORAGE_SIZE ${storage_size}u
#define ${P}_STEP_COUNT ${step_count}u
#define ${P}_TENSOR_COUNT ${tensor_count}u

/* A program need not use every table. */
#if defined(__GNUC__)
#define ${P}_TABLE static const __attribute__((unused))
#else
#define ${P}_TABLE static const
#endif

typedef ${bytes_type} ${p}_bytes;
typedef ${index_type} ${p}_index;

enum { ${actions} };

/* Tensors, in the graph's order. An operation has the number of its first result. */
enum {
${numbers}
};

typedef struct {
    ${p}_bytes offset;
    ${p}_index tensor;
} ${p}_operand;

typedef struct {
    ${p}_bytes offset;         /* of the tensor in the arena; for a compute, of its workspace */
    ${p}_bytes size;           /* of the same; 0 for no workspace */
    ${p}_bytes storage_offset; /* for a page-out or a page-in */
    ${p}_index tensor;         /* for a compute, the operation */
    ${p}_index first_operand;  /* in ${p}_operands: a compute's inputs, and then its results */
    ${p}_index input_count;
    ${p}_index result_count;
    uint8_t action;
} ${p}_step;

${P}_TABLE ${p}_step ${p}_steps[${P}_STEP_COUNT] = {
${steps}
};

${P}_TABLE ${p}_operand ${p}_operands[] = {
${operands}
};

${P}_TABLE ${p}_bytes ${p}_sizes[${P}_TENSOR_COUNT] = {
${sizes}
};

/* In UTF-8. */
${long_names}${P}_TABLE char *const ${p}_names[${P}_TENSOR_COUNT] = {
${names}
};
${stored}""")

_STORED = Template("""
/* Stored tensors. Before the first step each must be at its storage_offset, and a resident one at its offset
   in the arena too. A step leaves a resident one there, and may leave its copy on storage out of date. */
#define ${P}_STORED_COUNT ${count}u

typedef struct {
    ${p}_bytes storage_offset;
    ${p}_bytes offset;
    ${p}_index tensor;
    uint8_t is_resident;
} ${p}_home;

${P}_TABLE ${p}_home ${p}_stored[${P}_STORED_COUNT] = {
${homes}
};
""")


def require_prefix(prefix: str) -> None:
    if not (isinstance(prefix, str) and re.fullmatch("[A-Za-z][A-Za-z0-9]*(_[A-Za-z0-9]+)*", prefix)):
        raise OptionError(
            f"The prefix {prefix!r} cannot start a C name. Give letters and digits, a letter first, with "
            "single underscores between them."
        )


def header_text(
    layout: Layout, prefix: str, program: Program | None, weights: Mapping[str, bytes] | None
) -> str:
    lower, upper, nodes = prefix.lower(), prefix.upper(), layout.graph.nodes
    ids = [f"{upper}_ID_{word}" for word in c_text.identifiers([node.label for node in nodes])]
    actions = [f"{upper}_{action.upper()}" for action in ACTIONS]
    steps, operands = [], list[Operand]()
    for step in layout.steps():
        counts = f"{len(operands)}, {len(step.inputs)}, {len(step.results)}"
        places = f"{step.offset}u, {step.size}u, {step.storage_offset or 0}u"
        steps.append(f"{{{places}, {ids[step.tensor]}, {counts}, {actions[step.action]}}}")
        operands += step.inputs + step.results

    strings = c_text.Strings(f"{lower}_name")
    names = [strings.literal(node.label) for node in nodes]
    resident = layout.resident
    homes = [
        f"{{{layout.storage_offsets[x]}u, {resident.get(x, 0)}u, {ids[x]}, {int(x in resident)}}}"
        for x in range(len(layout.graph.stored))
    ]
    outside = [blocks_of(program, home)[1] for home in ("weights", "fixed")] if program else []
    body = _BODY.substitute(
        contents="activations and stored tensors" if homes else "activations only",
        stored=_STORED.substitute(p=lower, P=upper, count=len(homes), homes=rows(homes)) if homes else "",
        p=lower,
        P=upper,
        size=layout.size,
        alignment=layout.alignment,
        storage_size=layout.storage_size,
        step_count=len(steps),
        tensor_count=len(nodes),
        bytes_type="uint32_t" if max(layout.size, layout.storage_size, *outside) < 2**32 else "uint64_t",
        index_type="uint16_t" if max(len(operands), len(steps)) < 2**16 else "uint32_t",
        actions=", ".join(actions),
        numbers=rows(ids),
        steps=rows(steps),
        operands=rows(f"{{{offset}u, {ids[tensor]}}}" for tensor, offset in operands),
        sizes=rows(f"{node.cost_ram}u" for node in nodes),
        long_names=strings.definitions,
        names=rows(names),
    )
    body += CallTables(layout, program, weights, prefix).text() if program else ""
    # Two plans under one prefix then fail to compile, where a shared guard would hide the second.
    guard = f"{upper}_H_{hashlib.sha256(body.encode()).hexdigest()[:8].upper()}"
    title = "/* Steps and addresses, written by remat-opt place. Do not edit. */"
    title += f"\n/* {caveat} */" if (caveat := layout.replay._caveat) else ""
    return f"{title}\n#ifndef {guard}\n#define {guard}\n\n{body}\n#endif\n"
