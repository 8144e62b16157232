"""onnxruntime's own operators, spelled out in standard ones so that our fusions and kernels serve them."""
