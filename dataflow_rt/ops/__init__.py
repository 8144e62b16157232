"""The operator set, with the newest ONNX meanings. `registry` says how an operator is defined."""
