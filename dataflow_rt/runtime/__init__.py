"""Compiled models: checking inputs, choosing tasks for a call, and running them."""
