"""What a model may ask for. Each is checked before the work that it bounds."""

# The newest opset of each domain whose meanings are known here.
NEWEST_OPSETS = {"": 29, "ai.onnx.ml": 5, "ai.onnx.preview": 1, "ai.onnx.preview.training": 1}

# Counting those of subgraphs, and a function's once for each call.
MOST_NODES = 1_000_000

# Subgraphs and function calls, together.
DEEPEST_NESTING = 30

HIGHEST_RANK = 32

# Protobuf's own limit. Raw weights do not count, since they are never parsed.
LARGEST_STRUCTURE_BYTES = 2**31 - 1

# All sparse tensors together, once dense.
MOST_SPARSE_BYTES = 2**32
