"""Machine code: compiling kernels with Numba, caching and loading them, and running them on several cores."""
