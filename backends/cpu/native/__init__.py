"""What kernels stand on: vectors, the tables that they read, and the threads that run them."""
