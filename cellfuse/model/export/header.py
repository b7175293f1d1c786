"""The C header of an exported model. Text from the model becomes a plain identifier or an escaped comment."""

from __future__ import annotations

import math
import re
import textwrap
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from cellfuse.base.seeds import SEED
from cellfuse.codegen.cpu.emit.standalone import NULL_POINTER, WRONG_PROCESSOR, Carried, Standalone
from cellfuse.ir.graph import HALVES, TensorType
from cellfuse.ir.primitives import Bounded
from cellfuse.ir.symbolic import evaluate
from cellfuse.model.export.platforms import InstructionSet
from cellfuse.runtime.cache import digest

LABEL = "Written by cellfuse export."
MAX_IDENTIFIER = 64

Tensors = Sequence[tuple[str, TensorType]]


def identifier(text: str) -> str:
    """Runs of ASCII letters and digits, joined by underscores. May be empty, or start with a digit."""
    return "_".join(re.findall("[A-Za-z0-9]+", text))[:MAX_IDENTIFIER].rstrip("_")


def _comment(text: str) -> str:
    """Nothing that could open or close a comment, or make a trigraph, is left."""
    return re.sub(
        r"\*|\?(?=\?)", lambda found: f"\\x{ord(found[0]):02x}", text.encode("unicode_escape").decode()
    )


def _c_type(dtype: np.dtype) -> str:
    if dtype in HALVES:
        return "uint16_t"
    return {"float32": "float", "float64": "double", "bool": "bool"}.get(dtype.name, f"{dtype.name}_t")


def _initial(name: str, array: np.ndarray) -> str:
    """A state's first value in C, as little-endian bytes, which spell every type and value exactly."""
    data = array.tobytes()
    lines = textwrap.fill(
        ", ".join(map(str, data or b"\0")), 110, initial_indent="    ", subsequent_indent="    "
    )
    return (
        "/* This input is state. Copy these bytes into it, with memcpy, before a stream's first call. */\n"
        f"static const unsigned char {name}[] = {{\n{lines}}};"
    )


def _parameter_names(prefix: str, tensors: Tensors) -> Iterator[str]:
    taken: set[str] = set()
    for position, (text, _) in enumerate(tensors):
        name = f"{prefix}_{identifier(text) or position}"
        while name in taken:
            name += f"_{position}"
        taken.add(name)
        yield name


def _size(name: str, role: str, size: int) -> str:
    own, capitals = f"{name}_{role}_BYTES", f"{name.upper()}_{role}_BYTES"
    return f"#define {own} {size}" + f"\n#define {capitals} {own}" * (own != capitals)


def _stream(name: str, state_bytes: int, parameters: Sequence[str]) -> str:
    parameter_lines = ",\n    ".join(["void *state", "void *workspace", *parameters])
    return f"""
{_size(name, "STATE", state_bytes)}

/* Starts a stream. Call it before the first step. The state is memory of any alignment, one for each stream.
 * It holds no pointers, so a copy of its bytes continues the same stream. */
void {name}_reset(void *state);

/* As {name}_run, but keeps the state itself. A step that fails leaves the state as it was. */
int {name}_step(
    {parameter_lines});
"""


def header(
    name: str,
    platform: InstructionSet,
    code: Standalone,
    inputs: Tensors,
    outputs: Tensors,
    checks: Sequence[Bounded],
    defaults: Mapping[str, np.ndarray],
    warnings: Sequence[str],
    carried: Carried | None,
) -> str:
    """The text of NAME.h. `defaults` has the first value of each state input that the model gives one."""
    sizes, parameters = [], []
    for prefix, qualifier, tensors in (("in", "const ", inputs), ("out", "", outputs)):
        for parameter, (text, type_) in zip(_parameter_names(prefix, tensors), tensors, strict=True):
            elements = math.prod(evaluate(size, {}) for size in type_.shape)
            sizes.append(f'#define {name}_{parameter}_ELEMENTS {elements} /* "{_comment(text)}": {type_} */')
            if prefix == "in" and text == SEED:
                sizes.append("/* It decides the random draws. Give it two new numbers in each call. */")
            if prefix == "in" and text in defaults:
                sizes.append(_initial(f"{name}_{parameter}_INITIAL", defaults[text]))
            parameters.append(f"{qualifier}{_c_type(type_.dtype)} *{parameter}")
    failures = "".join(
        f"\n *   {number}: {_comment(check.subject)} is outside {check.low}..{check.high}."
        for number, check in enumerate(checks, 1)
    )
    warned = "".join(f"\n *\n * Warning: {_comment(warning)}" for warning in warnings)
    libraries = "" if platform.machine.is_wasm else " and the C maths library (-lm)"
    stream = ""
    if carried:
        fed = [x for n, x in enumerate(parameters[: len(inputs)]) if n not in carried.feeding]
        stream = _stream(name, code.state_bytes, fed + [parameters[len(inputs) + n] for n in carried.shown])
    size_lines, parameter_lines = "\n".join(sizes), ",\n    ".join(["void *workspace", *parameters])
    text = f"""\
/* {LABEL} Link with {name}.o{libraries}.
 * It is for {platform.machine.triple}, on {platform.needs}. */
#ifndef CELLFUSE_{name}_H
#define CELLFUSE_{name}_H

#include <stdbool.h>
#include <stdint.h>

{_size(name, "WORKSPACE", code.workspace_bytes)}

{size_lines}

#define {name}_NULL_POINTER ({NULL_POINTER})
#define {name}_WRONG_PROCESSOR ({WRONG_PROCESSOR})

#ifdef __cplusplus
extern "C" {{
#endif

/* Runs the model once. It does not allocate, lock, start threads or call the system.
 *
 * The workspace is scratch memory, of any alignment and contents. Calls that run at once need one each.
 * Arrays are row-major. An output may overlap inputs, so one buffer can hold a state's old and new value.
 * It must not overlap another output or the workspace.
 *
 * Returns 0 on success. After any other result the outputs mean nothing.{failures}{warned} */
int {name}_run(
    {parameter_lines});
{stream}
#ifdef __cplusplus
}}
#endif
#endif
"""
    return text + _checksum_line(text.encode()).decode() + "\n"


def _checksum_line(text: bytes) -> bytes:
    """Blind to white space, which version control may change."""
    return f"/* Checksum: {digest(b''.join(text.split()))[:16]} */".encode()


def is_unedited(contents: bytes) -> bool:
    text, _, last = contents.rstrip().rpartition(b"\n")
    return last == _checksum_line(text)
