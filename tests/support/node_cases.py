"""The cases of ONNX's own node tests."""

import warnings
from functools import cache

import numpy as np
import onnx
from onnx.backend.test.loader import load_model_tests
from packaging.version import Version

# onnx 1.23 expects other values here than onnx 1.24 and onnxruntime give.
CORRECTED_IN_1_24 = {f"test_resize_downsample_scales_{mode}_align_corners" for mode in ("linear", "cubic")}


@cache
def all_cases():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = load_model_tests(kind="node")
    outdated = CORRECTED_IN_1_24 if Version(onnx.__version__) < Version("1.24") else ()
    return [case for case in cases if case.name not in outdated]


def as_array(x):
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)
