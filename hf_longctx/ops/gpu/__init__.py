"""What the Triton kernels share: tensors of any stride, real and complex numbers, and passing states along a row.

No kernel uses an atomic operation, so every result is the same from run to run.
"""
