"""Frontends translate model files into operand graphs."""
