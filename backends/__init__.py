"""Backends: each folder turns operations into functions for one kind of device."""
