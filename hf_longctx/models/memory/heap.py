"""Gives freed memory back to the system.

glibc serves blocks of up to 32 MiB from its heap, and keeps them when they are freed. A long row's tensors are of that
size, and the gaps between them would grow to twice the memory that is in use.
"""

import ctypes
import sys

_trim = getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def release_freed_memory() -> None:
    """This changes no setting of the process, and does nothing under another C library."""
    if _trim is not None:
        _trim(0)
