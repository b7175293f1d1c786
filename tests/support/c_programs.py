"""Builds and runs programs around exported models: in C, or for WebAssembly in JavaScript.

The calls are written once, in what the two languages have in common.
"""

import platform
import shutil
import subprocess
from dataclasses import dataclass, field

import numpy as np
import pytest

from cellfuse.codegen import pipeline
from cellfuse.codegen.cpu.emit.standalone import standalone
from cellfuse.model.export.platforms import instruction_set
from cellfuse.runtime.cpu import jit

_PRELUDE = r"""
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#ifdef _WIN32
#include <fcntl.h>
#include <io.h>
#include <windows.h>
#define mmap(at, size, ...) VirtualAlloc(at, size, MEM_COMMIT | MEM_RESERVE, PAGE_READWRITE)
#define mprotect(at, size, how) !VirtualFree(at, size, MEM_DECOMMIT)
#define MAP_FAILED NULL
__attribute__((constructor)) static void binary(void) { _setmode(0, _O_BINARY); _setmode(1, _O_BINARY); }
int _fltused; /* which Microsoft's C library has */
#else
#include <sys/mman.h>
#endif
#define let void *

/* Dirty memory that ends at an unreadable page. */
static void *fenced(size_t size) {
    size_t page = 65536, room = (size + page - 1) / page * page;
    char *start = mmap(0, room + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (start == MAP_FAILED || mprotect(start + room, page, PROT_NONE)) exit(90);
    return memset(start + room - size, 255, size);
}
static void get(void *data, size_t size) { if (fread(data, 1, size, stdin) != size) exit(91); }
static void put(void *data, size_t size) { fwrite(data, 1, size, stdout); }
"""
_NODE_PRELUDE = """
const fs = require("fs"), input = fs.readFileSync(0), written = [];
const code = new WebAssembly.Module(fs.readFileSync(__dirname + "/main.wasm"));
for (const [name, x] of Object.entries(new WebAssembly.Instance(code).exports)) {
    if (name.endsWith("_bytes")) globalThis[name.replace(/_[a-z]+_bytes$/, end => end.toUpperCase())] = x();
    else globalThis[name] = x;
}
const bytes = () => new Uint8Array(memory.buffer);
let read = 0, status;
function fenced(size) {
    memory.grow(Math.ceil(size / 65536));
    bytes().fill(255, bytes().length - size);
    return bytes().length - size;
}
const get = (data, size) => bytes().set(input.subarray(read, read += size), data);
const put = (data, size) => written.push(bytes().slice(data, data + size));
const memmove = (to, data, size) => bytes().copyWithin(to, data, data + size);
process.exitCode = main() & 255;
process.stdout.write(Buffer.concat(written));
"""
_FOREIGN_TOOLS = {
    "windows": ("x86_64-w64-mingw32-gcc", ["wine"]),
    "armv7": ("arm-linux-gnueabihf-gcc", ["qemu-arm", "-cpu", "cortex-a8"]),
    "wasm32": ("wasm-ld", ["node"]),
}


def tools_for(architecture):
    """The C compiler or the linker, and what runs its programs."""
    is_native = architecture == platform.machine()
    compiler, runner = (
        ("gcc", []) if is_native else (f"{architecture}-linux-gnu-gcc", [f"qemu-{architecture}"])
    )
    compiler, runner = _FOREIGN_TOOLS.get(architecture, (compiler, runner))
    if missing := [tool for tool in (compiler, *runner[:1]) if not shutil.which(tool)]:
        pytest.skip(f"needs {' and '.join(missing)}")
    return compiler, runner


def build(folder, source, architecture):
    """The command that runs `source`, linked with every object in the folder."""
    compiler, runner = tools_for(architecture)
    (folder / "main.c").write_text(source)
    flags = ["-Wall", "-Wextra", "-Werror", "-Wno-unused-function", "-trigraphs", "-Wl,--fatal-warnings"]
    linking = [*map(str, folder.glob("*.o")), "-lm", *["-static"] * bool(runner)]
    program = "main"
    if architecture == "windows":
        program, linking = "main.exe", [*linking, "-lntdll"]  # for __chkstk
    subprocess.run([compiler, *flags, "main.c", *linking, "-o", program], cwd=folder, check=True)
    return [*runner, str(folder / program)]


def build_script(folder, body):
    """The command that runs JavaScript with every object in the folder. They may import nothing."""
    linker, runner = tools_for("wasm32")
    subprocess.run([linker, "--no-entry", *folder.glob("*.o"), "-o", folder / "main.wasm"], check=True)
    (folder / "main.cjs").write_text(f"function main() {{\n{body}}}{_NODE_PRELUDE}")
    return [*runner, str(folder / "main.cjs")]


@dataclass
class Calls:
    """Calls of one exported model. A state's output and input are one buffer, which is fed only once."""

    name: str
    feeds: list[dict]
    expected: list[dict]
    state: dict = field(default_factory=dict)

    def fed(self, number):
        return {k: x for k, x in self.feeds[number].items() if not number or k not in self.state.values()}

    def source(self):
        inputs = {name: f"i{n}" for n, name in enumerate(self.feeds[0])}
        outputs = {x: inputs.get(self.state.get(x), f"o{n}") for n, x in enumerate(self.expected[0])}
        sizes = {outputs[k]: x.nbytes for k, x in self.expected[0].items()}
        sizes |= {inputs[k]: x.nbytes for k, x in self.feeds[0].items()}
        lines = [f"let {x} = fenced({size});" for x, size in sizes.items()]
        lines.append(f"let workspace = fenced({self.name}_WORKSPACE_BYTES + 63);")
        for number in range(len(self.feeds)):
            lines += [f"get({inputs[k]}, {x.nbytes});" for k, x in self.fed(number).items()]
            # Each call's workspace has another alignment. The first ends at the fence.
            arguments = [f"workspace + {63 - number % 64}", *inputs.values(), *outputs.values()]
            lines.append(f"if ((status = {self.name}_run({', '.join(arguments)}))) return status;")
            lines += [f"put({x}, {sizes[x]});" for x in outputs.values()]
        return "{\n" + "\n".join(lines) + "\n}\n"


@dataclass
class Steps(Calls):
    """Steps of one exported stream. Its state moves in every step, and is misaligned in every other."""

    def source(self):
        inputs = {name: f"i{n}" for n, name in enumerate(self.feeds[0])}
        outputs = {name: f"o{n}" for n, name in enumerate(self.expected[0])}
        sizes = {inputs[k]: x.nbytes for k, x in self.feeds[0].items()}
        sizes |= {outputs[k]: x.nbytes for k, x in self.expected[0].items()}
        lines = [
            *(f"let {x} = fenced({size});" for x, size in sizes.items()),
            f"let state = fenced({self.name}_STATE_BYTES + 1);",
            f"let workspace = fenced({self.name}_WORKSPACE_BYTES);",
            f"{self.name}_reset(state);",
        ]
        for n in range(len(self.feeds)):
            lines += [f"get({x}, {sizes[x]});" for x in inputs.values()]
            lines.append(f"memmove(state + {n % 2}, state + {max(n - 1, 0) % 2}, {self.name}_STATE_BYTES);")
            arguments = [f"state + {n % 2}", "workspace", *sizes]
            lines.append(f"if ((status = {self.name}_step({', '.join(arguments)}))) return status;")
            lines += [f"put({x}, {sizes[x]});" for x in outputs.values()]
        return "{\n" + "\n".join(lines) + "\n}\n"


def run_calls(folder, architecture, *models, runner=()):
    """The exit status of one program that makes all the calls, and each call's outputs."""
    includes = "".join(f'#include "{x.name}.h"\n' for x in models)
    body = "".join(x.source() for x in models)
    program = f"{includes}{_PRELUDE}int main(void) {{\nint status;\n{body}}}\n"
    command = build_script(folder, body) if architecture == "wasm32" else build(folder, program, architecture)
    data = b"".join(x.tobytes() for m in models for n in range(len(m.feeds)) for x in m.fed(n).values())
    done = subprocess.run([*runner, *command], input=data, capture_output=True, timeout=120)
    if done.returncode:
        return done.returncode, None
    results, at = [], 0
    for expected in (call for model in models for call in model.expected):
        results.append({})
        for name, x in expected.items():
            results[-1][name] = np.frombuffer(done.stdout, x.dtype, x.size, at).reshape(x.shape)
            at += x.nbytes
    return 0, results


def run_graph(folder, architecture, graph, arrays):
    """The results of an IR graph of fixed shapes, as an exported object computes them."""
    machine = instruction_set(architecture, None).machine
    code = standalone(pipeline.for_cpu(graph, [], machine).program, machine, "m", b"")
    (folder / "m.o").write_bytes(jit.object_code(code.source, machine))
    (folder / "m.h").write_text(f"#define m_WORKSPACE_BYTES {code.workspace_bytes}\nint m_run();")
    results = {n: np.empty(x.shape, x.dtype) for n, x in enumerate(graph.results)}
    status, given = run_calls(folder, architecture, Calls("m", [dict(enumerate(arrays))], [results]))
    assert status == 0
    return list(given[0].values())
