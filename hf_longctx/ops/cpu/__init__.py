"""What the numba kernels share: vectors, their mathematics, and the launch on torch's threads."""
