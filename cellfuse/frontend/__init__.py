"""ONNX files and Python functions to IR. Both use the operators of `frontend.operators`."""
