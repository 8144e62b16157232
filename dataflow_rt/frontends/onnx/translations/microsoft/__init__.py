"""onnxruntime's own operators, spelled out in standard ones so that the passes and tuned kernels serve them."""
