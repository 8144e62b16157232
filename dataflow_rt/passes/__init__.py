"""Rewrites of operand graphs. Each pass takes a graph and returns one with the same meaning."""
