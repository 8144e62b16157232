"""Machine code from Python functions: compiled by Numba, cached, and loaded without it."""
