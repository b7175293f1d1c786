"""The table against ONNX's schemas, and the page that is made from it."""

import runpy
from pathlib import Path

import onnx

from cellfuse.frontend.onnx import load  # noqa: F401 (fills the table)
from cellfuse.frontend.onnx.schemas import find_schema
from cellfuse.frontend.table import TABLE, find_lowering

# With any value but the default, these make a node unsupported.
UNREAD = {
    ("BatchNormalization", "training_mode"),
    ("Constant", "value_string"),
    ("Constant", "value_strings"),
    ("Resize", "antialias"),
}


def test_every_attribute_and_input_is_read_at_every_opset():
    unread = set()
    for op_type in (op_type for domain, op_type in TABLE if not domain):
        for opset in range(7, onnx.defs.onnx_opset_version() + 1):
            if schema := find_schema("", op_type, opset):
                signature = find_lowering("", op_type, opset).signature
                signature.bind_partial(*schema.input_names)
                unread |= {(op_type, name) for name in schema.attributes if name not in signature.parameters}
    assert unread == UNREAD


def test_the_page_of_operators_is_current():
    script = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "make_operators.py"))
    written, made = script["PAGE"].read_text(encoding="utf-8"), script["page"]()
    if f"onnx {onnx.__version__} " not in written:  # the last section depends on the version
        written, made = (text.partition(script["FUNCTIONS_HEADING"])[0] for text in (written, made))
    assert written == made, "run python docs/make_operators.py"
