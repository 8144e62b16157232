"""Functions that restate a node in our operators: older meanings, subgraphs, and other vendors' operators."""
