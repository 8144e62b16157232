"""From an operand graph to functions: backends, the artifact, and binding to concrete shapes."""
