"""cellfuse: a compiler for recurrent ONNX models."""
