"""onnxruntime as the oracle, and what it means to agree with it."""

import os

import numpy as np


def open_onnxruntime(model):
    """A one-thread session for a path, bytes or a ModelProto."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else model
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def run_onnxruntime(model, feed):
    """The outputs by name. `model` may also be an open session."""
    session = model if hasattr(model, "run") else open_onnxruntime(model)
    names = [output.name for output in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def assert_matches(actual, expected, tolerance=1e-4, exact=None):
    """Takes two dicts, two lists or two arrays. Shapes, dtypes, integers and NaNs must be the same.

    Floats must be within `tolerance`, absolute plus relative. Failing that, `exact()` may give float64
    results: `actual` must then be at most four times as far from those as `expected` is.
    """
    if not isinstance(expected, dict | list | tuple):
        return assert_matches([actual], [expected], tolerance, exact and (lambda: [exact()]))
    assert len(actual) == len(expected)
    for key in expected if isinstance(expected, dict) else range(len(expected)):
        ours, theirs = np.asarray(actual[key]), np.asarray(expected[key])
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape), f"output {key!r}"
        if theirs.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs, err_msg=f"output {key!r}")
            continue
        ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
        if exact and not np.allclose(ours, theirs, tolerance, tolerance, equal_nan=True):
            truth = exact()[key]
            if np.abs(ours - truth).max() <= 4 * np.abs(theirs - truth).max():
                continue
        np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=f"output {key!r}")
