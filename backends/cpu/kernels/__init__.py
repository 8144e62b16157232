"""Numba source of the kernels. It is imported only to compile one that is not in the cache.

A kernel is `name(first, last, scratch, *arguments)`: serial code for a range of independent work items,
with scratch that is private to its thread. Annotations give the types; strides count elements.
Nothing in it may raise, which rules out a `range` whose step is a variable.
"""
