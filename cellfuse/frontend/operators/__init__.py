"""The operators, by family: functions of IR values, each entered in the table as an ONNX lowering."""
