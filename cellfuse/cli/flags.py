"""The flags that the commands share, and their meaning."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from cellfuse.errors import InputError, as_flag

if TYPE_CHECKING:
    from cellfuse.frontend.onnx import OnnxModel
    from cellfuse.model import Model
    from cellfuse.model.file import OnnxFile

ModelPath = Annotated[
    Path, Argument(metavar="MODEL", help="An .onnx file, or a saved folder.", readable=False)
]
Target = Annotated[str, Option(metavar="T", help="cpu, cuda, cuda-emulated or numpy; auto is cpu here.")]
Threads = Annotated[int | None, Option(metavar="N", help="The most CPU threads to use.")]
Precision = Annotated[
    str | None, Option(metavar="P", help="Lets products round their operands to float16, bfloat16 or int8.")
]
ShapeFlags = Annotated[
    list[str] | None, Option("--shape", metavar="NAME=1,576", help="Pins an input's shape.")
]
DimFlags = Annotated[list[str] | None, Option("--dim", metavar="AXIS=4", help="Pins a named dynamic axis.")]
InputFlags = Annotated[
    list[str] | None,
    Option(
        "--input", "-i", metavar="NAME=VALUE", help="An input: a .npy, .json or .pb file, a number or a list."
    ),
]
InputsFile = Annotated[
    Path | None,
    Option("--inputs", metavar="FILE", help="Inputs by name: .npz, .json, or a folder of .pb files."),
]
StateFlags = Annotated[
    list[str] | None,
    Option("--state", metavar="OUTPUT=INPUT", help="A state pair, if they cannot be inferred; or none."),
]
Along = Annotated[
    str | None, Option("--along", metavar="AXIS", help="Streams in blocks along this dynamic axis.")
]
Atol = Annotated[float | None, Option(metavar="X", help="Absolute tolerance. 1e-4 for float32.")]
Rtol = Annotated[float | None, Option(metavar="X", help="Relative tolerance. 1e-4 for float32.")]
Seed = Annotated[int, Option(metavar="N", min=0, help="Seeds the guessed inputs and the noise.")]
OptionalSeed = Annotated[int | None, Option(metavar="N", min=0, help="Makes random draws repeat.")]
Dump = Annotated[Path | None, Option(metavar="DIR", help="Writes the IR after every pass there.")]
Json = Annotated[bool, Option("--json", help="Prints the result, or the error, as JSON.")]
Debug = Annotated[bool, Option("--debug", help="Shows the traceback of an error.")]


def _assignments(flag: str, texts: Iterable[str] | None, example: str) -> Iterator[tuple[str, str]]:
    seen = set()
    for text in texts or ():
        name, equals, value = text.partition("=")
        if not equals or not name:
            raise InputError(f"cannot read {flag} {text!r}. Fix: write it as {flag} {example}.")
        if name in seen:
            raise InputError(f"{flag} gives {name!r} twice. Fix: keep one.")
        seen.add(name)
        yield name, value


def _size(text: str, name: str) -> int:
    if not text.strip().isdecimal() or len(text) > 20:
        raise InputError(f"{text!r} is no size for {name!r}. Fix: give whole numbers, as in 1,576.")
    return int(text)


def parse_shapes(shapes: list[str] | None, dims: list[str] | None) -> dict[str, Any]:
    pinned: dict[str, Any] = {
        name: _size(size, name) for name, size in _assignments("--dim", dims, "batch=4")
    }
    for name, text in _assignments("--shape", shapes, "NAME=1,576"):
        sizes = filter(None, text.strip("[]() ").replace("x", ",").split(","))
        pinned[name] = [None if size.strip() == "?" else _size(size, name) for size in sizes]
    return pinned


def parse_state(state: list[str] | None) -> dict[str, str] | None:
    if not state:
        return None
    return {} if state == ["none"] else dict(_assignments("--state", state, "h_out=h"))


def parse_inputs(
    model: OnnxModel | OnnxFile, inputs: list[str] | None, archive: Path | None = None, mapped: bool = False
) -> dict[str, Any]:
    """Reads the inputs. `-i` overrides `--inputs`, and one number may stand for a vector of one."""
    from cellfuse.tools.reading import holds_arrays, json_text, read_array, read_arrays

    declared = {info.name: info for info in (*model.inputs, *model.overridable)}
    values: dict[str, Any] = {**read_arrays(archive, model)[0]} if archive else {}
    for name, text in _assignments("-i", inputs, "NAME=FILE.npy or -i NAME=16000"):
        try:
            value = json_text.parsed(text.encode(errors="replace"))
        except InputError as error:
            path = os.path.expanduser(text)
            if not os.path.exists(path) and not holds_arrays(path):
                if text.startswith(("[", "{")):
                    raise InputError(f"cannot read the value of input {name!r}: {error}") from None
                raise InputError(
                    f"cannot read {text!r} for input {name!r}: it is neither a file nor JSON. "
                    "Fix: give FILE.npy, a number, true, false, or a list such as [3,2]."
                ) from None
            values[name] = read_array(path, declared.get(name), mapped)
        else:
            values[name] = json_text.as_array(value, declared.get(name))
    return values


def require_inputs(model: Model, given: Collection[str], stacked: bool, spared: Collection[str] = ()) -> None:
    """Names the flags for missing inputs. A name that is misspelt is left for the model to report."""
    inputs = model.signature.fed
    missing = [name for name in inputs if name not in given and name not in spared]
    if missing and set(given) <= model.signature.accepted.keys():
        file, others = ("FRAMES.npy", "") if stacked else ("FILE.npy", ", or --inputs FILE.npz, or --random")
        wanted = (as_flag("-i", name, "VALUE" if inputs[name].shape == () else file) for name in missing)
        raise InputError(f"inputs are missing. Fix: pass {' '.join(wanted)}{others}.")
