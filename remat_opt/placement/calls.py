"""The part of a header that says what each step computes: operators, arguments, shapes, types and weights."""

import math
from collections.abc import Mapping, Sequence
from string import Template

import numpy as np

from remat_opt._support.units import padded
from remat_opt.core.graph import numbered
from remat_opt.core.schedule import COMPUTE
from remat_opt.io.program import Attributes, Program
from remat_opt.placement import c_text
from remat_opt.placement.c_text import rows
from remat_opt.placement.layout import Layout

_ALIGNMENT = 16  # of each tensor outside the arena
_HOMES = {"arena": "IN_ARENA", "weights": "IN_WEIGHTS", "fixed": "IN_FIXED"}
_USUAL_TYPES = ("float32", "float16", "int8", "uint8", "int16", "int32", "int64", "bool")
_BYTES_PER_LINE = 32

_BODY = Template("""
/* What the steps compute, as operators of ${dialect}. Macros, so that #ifdef tells which a model needs. */
${operators}

enum { ${types} };

/* An argument lies in one of three blocks of bytes. The program provides the arena and the fixed one. */
enum { ${P}_IN_ARENA, ${P}_IN_WEIGHTS, ${P}_IN_FIXED, ${P}_ABSENT };
#define ${P}_WEIGHTS_SIZE ${weights_size}u
#define ${P}_FIXED_SIZE ${fixed_size}u
#define ${P}_VALUE_COUNT ${value_count}u
#define ${P}_INPUT_COUNT ${input_count}u
#define ${P}_OUTPUT_COUNT ${output_count}u

/* A tensor as an operator sees it. If it has scales, element q stands for scale * (q - zero_point). */
typedef struct {
    const char *name;
    const int64_t *shape;
    const float *scales;
    const int64_t *zero_points;
    ${p}_bytes size;
    ${p}_bytes offset; /* in the weights or the fixed block; in the arena, each argument has its own */
    uint32_t scale_count;
    uint8_t axis; /* along which there are several scales */
    uint8_t rank;
    uint8_t type;
    uint8_t home;
} ${p}_value;

typedef struct {
    const ${p}_value *value;
    ${p}_bytes offset; /* in its home */
} ${p}_argument;

/* One of text, integers and reals is not null. */
typedef struct {
    const char *name;
    const char *text;
    const int64_t *integers;
    const float *reals;
    uint32_t count;
} ${p}_attribute;

typedef struct {
    const ${p}_argument *inputs;
    const ${p}_argument *outputs;
    const ${p}_attribute *attributes;
    uint32_t input_count;
    uint32_t output_count;
    uint32_t attribute_count;
    uint32_t op; /* 0 for a step that is no compute */
} ${p}_call;

${long_names}${P}_TABLE char *const ${p}_operator_names[] = {
${operator_names}
};

${P}_TABLE int64_t ${p}_integers[] = {
${integers}
};

${math}${P}_TABLE float ${p}_reals[] = {
${reals}
};

/* The first stands for an optional argument that is left out. */
${P}_TABLE ${p}_value ${p}_values[${P}_VALUE_COUNT] = {
${values}
};

${P}_TABLE ${p}_attribute ${p}_attributes[] = {
${attributes}
};

${P}_TABLE ${p}_argument ${p}_arguments[] = {
${arguments}
};

/* One for each of ${p}_steps. */
${P}_TABLE ${p}_call ${p}_calls[${P}_STEP_COUNT] = {
${calls}
};

/* The model's own, in its order. Fill the inputs before each run of the steps, and then read the outputs. */
${P}_TABLE ${p}_argument ${p}_inputs[] = {
${inputs}
};

${P}_TABLE ${p}_argument ${p}_outputs[] = {
${outputs}
};
${weights}""")

_WEIGHTS = Template("""
/* Little-endian. The union aligns the bytes. */
#define ${P}_HAS_WEIGHTS 1
${P}_TABLE union {
    uint8_t bytes[${P}_WEIGHTS_SIZE + 1];
    uint64_t alignment;
} ${p}_weights = {{
${data}
}};
""")


def blocks_of(program: Program, home: str) -> tuple[dict[str, int], int]:
    """The offset of each tensor in the weights or in the fixed block, and that block's size."""
    offsets, end = dict[str, int](), 0
    for value in program.values:
        if value.home == home and value.storage not in offsets:
            offsets[value.storage] = padded(end, _ALIGNMENT)
            end = offsets[value.storage] + value.size
    return offsets, end


class CallTables:
    """`weights` holds the bytes of each, if they are to be written too."""

    def __init__(
        self, layout: Layout, program: Program, weights: Mapping[str, bytes] | None, prefix: str
    ) -> None:
        self._layout, self._program, self._weights = layout, program, weights
        self._p, self._P, self._ids = prefix.lower(), prefix.upper(), numbered(layout.graph).ids
        self._blocks = {home: blocks_of(program, home) for home in ("weights", "fixed")}
        self._outside = self._blocks["weights"][0] | self._blocks["fixed"][0]
        self._strings = c_text.Strings(f"{self._p}_text")
        # C has no empty arrays, so each opens with a filler.
        self._integers, self._reals = ["0"], ["0"]
        self._attributes, self._arguments = ["{0, 0, 0, 0, 0}"], [self._argument(None, {})]
        self._pooled: dict[tuple[str, ...], int] = {}

    def text(self) -> str:
        program, upper = self._program, self._P
        kinds = list(dict.fromkeys(call.operator for call in program.calls.values()))
        macros = {
            kind: f"{upper}_OP_{word}" for kind, word in zip(kinds, c_text.identifiers(kinds), strict=True)
        }
        names = list(dict.fromkeys([*_USUAL_TYPES, *(value.type for value in program.values)]))
        types = {
            x: f"{upper}_TYPE_{word.upper()}"
            for x, word in zip(names, c_text.identifiers(names), strict=True)
        }
        values = [f'{{"", 0, 0, 0, 0, 0, 0, 0, 0, 0, {upper}_ABSENT}}', *self._values(types)]
        calls, first, last = self._calls(macros)
        operator_names = rows(map(self._strings.literal, ["", *kinds]))
        source, has_infinity = program.source, any(x[-1] != "f" for x in self._reals[1:])
        return _BODY.substitute(
            p=self._p,
            P=upper,
            dialect=source.format + f" at opset {source.opset}" * bool(source.opset),
            operators="\n".join(f"#define {macro} {k}u" for k, macro in enumerate(macros.values(), 1)),
            operator_names=operator_names,
            types=", ".join(types.values()),
            weights_size=self._blocks["weights"][1],
            fixed_size=self._blocks["fixed"][1],
            value_count=len(values),
            input_count=len(program.inputs),
            output_count=len(program.outputs),
            integers=rows(self._integers, 16),
            math="#include <math.h>\n" * has_infinity,
            reals=rows(self._reals, 6),
            long_names=self._strings.definitions,
            values=rows(values),
            attributes=rows(self._attributes),
            arguments=rows(self._arguments),
            calls=rows(calls),
            inputs=rows(self._argument(x, first) for x in [*program.inputs, None]),
            outputs=rows(self._argument(x, last) for x in [*program.outputs, None]),
            weights=self._weights_text(),
        )

    def _values(self, types: Mapping[str, str]) -> list[str]:
        cells = (
            (
                self._strings.literal(x.name),
                self._pool_integers(x.shape),
                self._pool_reals(x.scales),
                self._pool_integers(x.zero_points or [0] * len(x.scales)),
                f"{x.size}u, {self._outside.get(x.storage, 0)}u",
                f"{len(x.scales)}, {x.axis % 256}, {len(x.shape)}",
                f"{types[x.type]}, {self._P}_{_HOMES[x.home]}",
            )
            for x in self._program.values
        )
        return [f"{{{', '.join(row)}}}" for row in cells]

    def _calls(self, macros: Mapping[str, str]) -> tuple[list[str], dict[str, int], dict[str, int]]:
        """Also where each tensor of the arena is first made, and where it lies at the end."""
        calls, first, resident = [], dict[str, int](), dict[str, int]()
        for step in self._layout.steps():
            name = str(self._ids[step.tensor])
            if step.action != COMPUTE:
                resident[name] = step.offset
                if step.storage_offset is None:
                    del resident[name]
                calls.append("{0, 0, 0, 0, 0, 0, 0}")
                continue
            call = self._program.calls[name]
            made = {str(self._ids[tensor]): offset for tensor, offset in step.results}
            read = {str(self._ids[tensor]): offset for tensor, offset in step.inputs}
            for tensor, offset in made.items():
                first.setdefault(tensor, offset)
                resident.setdefault(tensor, offset)
            inputs = self._pool("arguments", self._arguments, [self._argument(x, read) for x in call.inputs])
            outputs = self._pool(
                "arguments", self._arguments, [self._argument(x, made) for x in call.outputs]
            )
            counts = f"{len(call.inputs)}, {len(call.outputs)}, {len(call.attributes)}"
            attributes = self._pool_attributes(call.attributes)
            calls.append(f"{{{inputs}, {outputs}, {attributes}, {counts}, {macros[call.operator]}}}")
        return calls, first, resident

    def _argument(self, number: int | None, in_arena: Mapping[str, int]) -> str:
        if number is None:
            return f"{{&{self._p}_values[0], 0}}"
        value = self._program.values[number]
        offset = (in_arena if value.home == "arena" else self._outside)[value.storage]
        return f"{{&{self._p}_values[{number + 1}], {offset}u}}"

    def _pool_attributes(self, attributes: Attributes) -> str:
        cells = []
        for name, value in attributes.items():
            if isinstance(value, str):
                content = f"{self._strings.literal(value)}, 0, 0, 0"
            elif any(isinstance(x, float) for x in value):
                content = f"0, 0, {self._pool_reals(value)}, {len(value)}"
            else:
                content = f"0, {self._pool_integers(value)}, 0, {len(value)}"
            cells.append(f"{{{self._strings.literal(name)}, {content}}}")
        return self._pool("attributes", self._attributes, cells)

    def _pool_integers(self, numbers: Sequence[float]) -> str:
        cells = ["INT64_MIN" if x == -(2**63) else str(x) for x in numbers]
        return self._pool("integers", self._integers, cells)

    def _pool_reals(self, numbers: Sequence[float]) -> str:
        return self._pool("reals", self._reals, [*map(_real, numbers)])

    def _pool(self, table: str, content: list[str], cells: list[str]) -> str:
        """A pointer to these cells in a table, where equal runs of cells are written once."""
        if not cells:
            return "0"
        if (key := (table, *cells)) not in self._pooled:
            self._pooled[key] = len(content)
            content += cells
        return f"&{self._p}_{table}[{self._pooled[key]}]"

    def _weights_text(self) -> str:
        if self._weights is None:
            return ""
        offsets, size = self._blocks["weights"]
        data = bytearray(size + 1)
        for name, offset in offsets.items():
            data[offset : offset + len(self._weights[name])] = self._weights[name]
        return _WEIGHTS.substitute(p=self._p, P=self._P, data=rows(map(str, data), _BYTES_PER_LINE))


def _real(number: float) -> str:
    with np.errstate(over="ignore"):
        single = np.float32(number)
    if math.isfinite(single):
        return f"{np.format_float_scientific(single, trim='0')}f"
    return "NAN" if math.isnan(single) else "INFINITY" if single > 0 else "-INFINITY"
