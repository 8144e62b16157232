"""Benchmarks against other runtimes. Run each as `python -m benchmarks.NAME` from the repository's root."""

import os

# onnxruntime reads this when it is imported, so it is set before any module here can import it.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
