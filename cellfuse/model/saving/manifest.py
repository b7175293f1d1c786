"""cellfuse.json: a model's pins and options, and the files that belong to it.

Every release must open what earlier ones wrote. A change of meaning needs a new `FORMAT_VERSION`.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from cellfuse.base.options import Options
from cellfuse.base.tensor_info import dtype_named
from cellfuse.errors import ModelError, UnsupportedError
from cellfuse.runtime.cache import digest

FORMAT, FORMAT_VERSION = "cellfuse saved model", 2
MANIFEST, MODEL, CODE = "cellfuse.json", "model.onnx", "compiled.bin"
_SAVE_AGAIN = "Fix: copy or save the model again"


@dataclass(frozen=True)
class Description:
    """All that a model is made from."""

    onnx: bytes
    onnx_digest: str
    shapes: Mapping[str, Any]
    constants: Mapping[str, np.ndarray]
    target: str
    options: Options
    seed: int | None = None

    def files(self, derived: Mapping[str, bytes]) -> dict[str, bytes]:
        """By name. `derived` are the source and the compiled code, which the model can do without."""
        constants = {_constant_file(n): x.tobytes() for n, x in enumerate(self.constants.values())}
        files = {MODEL: self.onnx, **constants, **derived}
        manifest = {
            "format": FORMAT,
            # A reader of version 1 would ignore a precision, and can open any other folder.
            "format_version": FORMAT_VERSION if self.options.precision else 1,
            "target": self.target,
            **self.options.settings(),
            "seed": self.seed,
            "shapes": self.shapes,
            "constants": [
                {"name": name, "dtype": x.dtype.name, "shape": x.shape} for name, x in self.constants.items()
            ],
            "sha256": {name: digest(data) for name, data in files.items()},
        }
        return files | {MANIFEST: (json.dumps(manifest, indent=2) + "\n").encode()}

    @classmethod
    def read(cls, file: Callable[[str], bytes | None]) -> Description:
        """`file` gives the contents for a name, or None."""
        manifest = parse(file(MANIFEST))

        def intact(name: str) -> bytes:
            if (data := file(name)) is None:
                raise ModelError(f"its {name} is missing. {_SAVE_AGAIN}.")
            if digest(data) != manifest["sha256"][name]:
                raise ModelError(
                    f"its {name} is damaged, or was changed after saving. {_SAVE_AGAIN}; "
                    "to use another ONNX file, compile that file."
                )
            return data

        try:
            constants = {
                x["name"]: np.frombuffer(intact(_constant_file(n)), dtype_named(x["dtype"])).reshape(
                    x["shape"]
                )
                for n, x in enumerate(manifest["constants"])
            }
            # An option that is newer than the folder keeps its default.
            options = Options(**{name: manifest.get(name, x) for name, x in Options().settings().items()})
            shapes, target, seed = dict(manifest["shapes"]), manifest["target"], manifest.get("seed")
            return cls(intact(MODEL), manifest["sha256"][MODEL], shapes, constants, target, options, seed)
        except (KeyError, TypeError, ValueError, SyntaxError) as error:
            raise ModelError(f"its {MANIFEST} is damaged ({error!r}). {_SAVE_AGAIN}.") from None


def _constant_file(number: int) -> str:
    """Row-major and little-endian. Numbered, since an input's name may be anything."""
    return f"constant{number}.bin"


def parse(data: bytes | None) -> dict[str, Any]:
    if data is None:
        raise ModelError(
            f"it has no {MANIFEST}. Fix: give an .onnx file, or a folder from `cellfuse compile` or `save`."
        )
    try:
        manifest = json.loads(data)
        is_ours, version = manifest["format"] == FORMAT, manifest["format_version"]
        if is_ours and version > FORMAT_VERSION:
            raise UnsupportedError(
                f"it has format {version}, and this cellfuse reads up to {FORMAT_VERSION}. "
                "Fix: upgrade cellfuse."
            )
        if is_ours and all(isinstance(x, str) for x in manifest["sha256"].values()):
            return dict(manifest)
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        pass
    raise ModelError(f"its {MANIFEST} is damaged, or is not cellfuse's. {_SAVE_AGAIN}.")
