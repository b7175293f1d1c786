"""The kernel IR of a few tiny models, as `dump=` writes it. `pytest --update-golden` rewrites the files."""

from pathlib import Path

import numpy as np
import pytest

import cellfuse
from cases.cells import cell_case
from tests.support import assert_matches, make_model, node, run_onnxruntime


def cell(name, **options):
    case = cell_case(name, hidden=3, inputs=4, **options)
    return case.model, case.feed


def ranked_embeddings():
    """A checked index, a softmax, a running sum and a sort."""
    table = np.random.default_rng(0).random((6, 5), np.float32)
    feed = {"tokens": np.int64([4, 0, -1])}
    nodes = [
        node("Gather", "table tokens", "rows", name="embed"),
        node("Softmax", "rows", "shares", name="share"),
        node("CumSum", "shares axis", "sums", name="sum"),
        node("TopK", "sums k", "values order", name="top"),
    ]
    weights = {"table": table, "axis": np.array(0), "k": np.int64([2])}
    return make_model(nodes, feed, ["values", "order"], weights), feed


CASES = {
    "ragged_gru": lambda: cell("GRU", lengths=True, linear_before_reset=1, optional=["B"], outputs=["Y"]),
    "lstm_step": lambda: cell("LSTM", steps=1, batch=1, outputs=["Y_h", "Y_c"]),
    "ranked_embeddings": ranked_embeddings,
}


@pytest.mark.parametrize("name", CASES)
def test_structure_and_values(name, tmp_path, request):
    proto, feed = CASES[name]()
    assert_matches(cellfuse.compile(proto, "cpu", dump=tmp_path)(feed), run_onnxruntime(proto, feed), 1e-5)
    (dumped,) = tmp_path.glob("*/kernels.ir")
    text, path = dumped.read_text(encoding="utf-8"), Path(__file__).parent / "golden" / f"{name}.ir"
    if request.config.getoption("--update-golden"):
        path.write_text(text, encoding="utf-8")
    assert text == path.read_text(encoding="utf-8")
