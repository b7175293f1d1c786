"""Races the streaming models, exported as WebAssembly, against onnxruntime-web under Node, on one thread.

It needs node and wasm-ld, and a folder in which `npm install onnxruntime-web` has been run.
The models come from the folder that CELLFUSE_SHARED names. Times are microseconds a frame.
"""

from __future__ import annotations

import argparse
import json
import os
import statistics
import subprocess
import tempfile
from pathlib import Path

import cellfuse
from benchmarks.cpu import print_row
from cases.real_models import MODELS, RealCase, model_case
from cellfuse.model.export import export


def measure(case: RealCase, packages: Path, folder: Path) -> dict[str, float]:
    """Each engine's time. Integer scalars, such as a sample rate, are pinned in the export."""
    pinned = {name: x for name, x in case.feed.items() if x.ndim == 0 and x.dtype.kind == "i"}
    shapes = {name: x.shape for name, x in case.feed.items() if name not in pinned}
    model = cellfuse.compile(case.path, "cpu", shapes=shapes, constants=pinned)
    stateful = model.stream(case.state).stateful
    (folder / "m.o").write_bytes(export(stateful.model, "m", "wasm32", None, stateful)[0]["m.o"])
    subprocess.run(["wasm-ld", "--no-entry", "m.o", "-o", "m.wasm"], cwd=folder, check=True)
    job = {
        "onnx": str(case.path),
        "wasm": str(folder / "m.wasm"),
        "feed": {name: [x.dtype.name, x.ravel().tolist(), x.shape] for name, x in case.feed.items()},
        "state": case.state,
        "inputs": [name for name in stateful.signature.inputs if name not in stateful.state],
        "outputs": list(stateful.shown),
    }
    settings = {"NODE_PATH": str(packages.resolve() / "node_modules"), "ORT_DISABLE_TELEMETRY": "1"}
    # Without its quick first compiler, Node runs both engines fully optimised from the start.
    command = ["node", "--no-liftoff", str(Path(__file__).with_suffix(".cjs"))]
    return json.loads(
        subprocess.check_output(command, input=json.dumps(job).encode(), env=os.environ | settings)
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("packages", type=Path, help="the folder that has node_modules/onnxruntime-web")
    parser.add_argument("names", nargs="*", help="models; all that stream by default")
    arguments = parser.parse_args()
    print_row("model", ["cellfuse", "ort-web", "speed-up"])
    print_row("-", ["-:"] * 3)
    ratios = []
    for name in arguments.names or [name for name in MODELS if model_case(name).kind == "stream"]:
        with tempfile.TemporaryDirectory() as folder:
            times = measure(model_case(name), arguments.packages, Path(folder))
        ratios.append(times["onnxruntime"] / times["cellfuse"])
        print_row(name, [f"{times['cellfuse']:,.1f}", f"{times['onnxruntime']:,.1f}", f"{ratios[-1]:.2f}"])
    print(f"\n{statistics.geometric_mean(ratios):.2f}x in geometric mean, at worst {min(ratios):.2f}x")


if __name__ == "__main__":
    main()
