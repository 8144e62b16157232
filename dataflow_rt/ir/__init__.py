"""The operand graph: symbolic dimensions, tensor types, operations, and a builder."""
