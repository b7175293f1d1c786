"""A quantised model's state is found as that of its float form is."""

import numpy as np
import pytest

import cellfuse
from cases.rewritten import rewritten
from cases.unrolled import Writer
from tests.support import make_model, node
from tests.support.native import normal
from tests.support.networks import saved

ROW = (np.float32, [1, 8])


def lstm_step(outputs):
    """Its ports have names that tell nothing. `outputs` makes them from the new h and c."""
    g = Writer(1, 8)
    products = (g.MatMul(name, g.weight(f"{name}_weights", 8, 32)) for name in "xp")
    results = outputs(g, *g.gates(g.Add(*products), "q"))
    g.nodes += [node("Identity", [value], [name]) for name, value in results.items()]
    return make_model(g.nodes, dict.fromkeys("xpq", ROW), dict.fromkeys(results, ROW), g.weights)


@pytest.mark.parametrize("rewrite", ["dynamic", "QDQ"])
def test_a_cell_is_followed_through_quantisation(rewrite, tmp_path):
    path = saved(lstm_step(lambda g, h, c: {"a": c, "b": h}), tmp_path)
    path = rewritten(path, [dict.fromkeys("xpq", normal(1, 8))], rewrite, tmp_path)
    assert cellfuse.compile(path, "numpy").stream().pairs == {"a": "q", "b": "p"}


def test_a_rounded_copy_of_the_state_is_not_taken_for_the_state():
    def outputs(g, h, c):
        scale = np.float32(0.1)
        return {"a": c, "b": h, "d": g.DequantizeLinear(g.QuantizeLinear(h, scale), scale)}

    with pytest.raises(cellfuse.InputError, match=r"cannot tell .*'b', 'd'"):
        cellfuse.compile(lstm_step(outputs), "numpy").stream()
