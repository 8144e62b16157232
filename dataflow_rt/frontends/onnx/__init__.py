"""The ONNX frontend. `reader` is the way in, and `importer` turns nodes into operations."""
