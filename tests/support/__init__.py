"""What the tests share. Cells, with a float64 implementation to compare with, are in `cases.cells`."""

from cases.building import make_model, node, single_node_model
from cases.comparing import assert_matches, run_onnxruntime
from cases.real_models import EXPORTS, MODELS, export_case, model_case, shared_folder
from tests.support.targets import COMPILED_TARGETS, TARGETS

__all__ = [
    "COMPILED_TARGETS",
    "EXPORTS",
    "MODELS",
    "TARGETS",
    "assert_matches",
    "export_case",
    "make_model",
    "model_case",
    "node",
    "run_onnxruntime",
    "shared_folder",
    "single_node_model",
]
