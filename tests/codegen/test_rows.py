"""Work is parted by rows only where the rows never meet."""

import numpy as np
import onnx.parser
import pytest

import cellfuse
from tests.support import COMPILED_TARGETS, assert_matches, run_onnxruntime

LOOP = "y = Scan<num_scan_inputs=1, body=s(float[1,64,128] h, float[1,64,128] e) => (float[1,64,128] n)"
ROWS_THAT_MEET = {
    "a shift in a loop": LOOP
    + "{a = MatMul(h, w) b = Add(a, e) t = Tanh(b) s = Pad(t, down) n = Add(s, t)}>(first, steps)",
    "a window in a loop": LOOP
    + "{t = Transpose<perm=[0,2,1]>(h) c = Conv<pads=[1,1]>(t, filters) u = Transpose<perm=[0,2,1]>(c)"
    " b = Add(u, e) n = Tanh(b)}>(first, steps)",
    "a shifted reduction": "m = ReduceMax<axes=[2]>(x) s = Pad(m, down) y = Sub(x, s)",
    "a shifted softmax": "m = Softmax(x) s = Pad(m, down) y = Sub(m, s)",
}


@pytest.mark.parametrize("target", COMPILED_TARGETS)
@pytest.mark.parametrize("name", ROWS_THAT_MEET)
def test_rows_that_read_their_neighbours_through_padding_are_not_parted(name, target):
    rng = np.random.default_rng(0)
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]>'
        "g(float[1,200,128] x, float[12,1,64,128] steps, float[1,64,128] first) => (float[1,a,b] y)"
        f"<int64[6] down = {{0,1,0,0,-1,0}}> {{{ROWS_THAT_MEET[name]}}}"
    )
    for key, shape in {"w": (128, 128), "filters": (128, 128, 3)}.items():
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(rng.standard_normal(shape, np.float32) / 40, key)
        )
    compiled = cellfuse.compile(model, target, threads=2)
    feed = {x.name: rng.standard_normal(x.shape, np.float32) for x in compiled.get_inputs()}
    assert_matches(compiled(feed), run_onnxruntime(model, feed))
