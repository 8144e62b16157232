"""Kernel generators: each turns operations with concrete shapes into launches of kernels."""
